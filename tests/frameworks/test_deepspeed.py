"""The plug-in in the real engine, on the CPU."""

import contextlib
import io
import os
import re
from unittest import mock

import pytest
import scalekeeper
import torch
from helpers import INF, NAN, on_ranks, snippet

os.environ["DS_ACCELERATOR"] = "cpu"

STAGES = ["0", "0 fused", "1", "2", "3"]


def in_engine(size, job, *arguments):
    return on_ranks(size, prepared, job, *arguments, preload=["deepspeed"])


def prepared(rank, job, *arguments):
    import deepspeed

    accelerator = type(deepspeed.get_accelerator())
    # A CPU without fp16 arithmetic runs it slowly, but rightly.
    accelerator.is_fp16_supported = accelerator.is_bf16_supported = lambda _: True
    # This keeps DeepSpeed on gloo, in place of compiling its shared-memory collectives.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        return job(rank, *arguments)


class Weights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(8))

    def forward(self, gradient, loss):
        self.seen = self.weight.detach().float().clone()
        total = self.weight.float().sum()
        result = total - total.detach() + loss
        total.register_hook(lambda upstream: upstream * gradient)
        return result


def start(stage, precision, attach=True, **extra):
    import deepspeed
    import scalekeeper.deepspeed

    model = Weights()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": int(stage[0]), "reduce_bucket_size": 64},
        **precision,
        **extra,
    }
    fused = torch.optim.SGD if "fused" in stage else deepspeed.runtime.engine.FusedAdam
    with mock.patch("deepspeed.runtime.engine.FusedAdam", fused):
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    scope = {"engine": engine, "scalekeeper": scalekeeper, "plugin": None}
    if attach:
        exec(snippet("docs/frameworks.md", "deepspeed"), scope)
    return engine, scope["plugin"]


def step(engine, gradient=0.125, loss=1.0):
    """Returns the weights' value before the step."""
    engine.backward(engine(gradient, loss))
    engine.step()
    [value] = set(engine.module.seen.tolist())
    return value


def fp16(**keys):
    return {"fp16": {"enabled": True, "initial_scale_power": 8, **keys}}


def in_fp16(rank, stage, folder):
    # Every growth step unscales by the scale that its backward pass used.
    engine, plugin = start(stage, fp16(loss_scale_window=2, hysteresis=3))
    assert [step(engine) for _ in range(7)] == [-n / 8 for n in range(7)]
    # Hysteresis holds twice.
    scales = []
    for _ in range(3):
        step(engine, INF if rank == 1 else 0.125)
        scales.append(plugin.get_scale())
    assert scales == [2048, 2048, 1024]
    assert engine.skipped_steps == 3

    engine.save_checkpoint(f"{folder}/ours", client_state={"mine": 1})
    engine, plugin = start(stage, fp16(loss_scale_window=2, hysteresis=3))
    assert engine.load_checkpoint(f"{folder}/ours")[1]["mine"] == 1
    assert (plugin.get_scale(), plugin.metrics()["scalekeeper/steps"]) == (1024, 10)
    assert [step(engine) for _ in range(2)] == [-7 / 8, -1]

    with pytest.raises(scalekeeper.TrainingFailed) as raised:
        for _ in range(9):
            step(engine, *((NAN, NAN) if rank == 1 else ()))
    assert plugin.get_scale() == 2048
    plugin.reset()
    assert [step(engine) for _ in range(2)] == [-9 / 8, -10 / 8]

    stock, _ = start(stage, fp16(initial_scale_power=5), attach=False)
    step(stock, 0)
    stock.save_checkpoint(f"{folder}/stock")
    engine, plugin = start(stage, fp16())
    engine.load_checkpoint(f"{folder}/stock")
    assert plugin.get_scale() == 32
    assert [step(engine) for _ in range(3)] == [0, -1 / 8, -2 / 8]
    assert plugin.get_scale() == 256  # It is still in charge, and searches upward.
    return str(raised.value)


@pytest.mark.parametrize("stage", STAGES)
def test_fp16(stage, tmp_path):
    first, second = in_engine(2, in_fp16, stage, tmp_path)
    assert first == second
    assert "step 20: training failed (nonfinite_loss)" in first
    assert "the loss is NaN on rank 1" in first


def in_bf16(rank, stage):
    extra = {"data_types": {"grad_accum_dtype": "fp32"}} if "fp32" in stage else {}
    engine, plugin = start(
        stage, {"bf16": {"enabled": True, "check_grad_overflow": False}}, **extra
    )
    gradients = (0.125, NAN if rank == 1 else 0.125, 0.125, 0.125)
    assert [step(engine, gradient) for gradient in gradients] == [0, -1 / 8, -1 / 8, -2 / 8]
    assert plugin.last_step.grad_norm == pytest.approx(0.125 * 8**0.5)
    with pytest.raises(scalekeeper.TrainingFailed, match="nonfinite_gradients"):
        for _ in range(8):
            step(engine, NAN)


@pytest.mark.parametrize("stage", [*STAGES, "1 with fp32 sums"])
def test_a_nan_never_reaches_bf16_weights(stage):
    in_engine(2, in_bf16, stage)


def accumulating(rank, stage):
    engine, _ = start(stage, fp16(loss_scale=64), gradient_accumulation_steps=4)
    return [step(engine) for _ in range(9)]


@pytest.mark.parametrize("stage", ["0", "2"])
def test_a_static_scale_with_accumulation(stage):
    assert in_engine(1, accumulating, stage) == [[0] * 4 + [-1 / 8] * 4 + [-2 / 8]]


def unrecognised(rank):
    import scalekeeper.deepspeed

    engine, _ = start("2", fp16(), attach=False)
    with mock.patch("deepspeed.__version__", "0.21.0"), pytest.raises(RuntimeError, match="only"):
        scalekeeper.deepspeed.attach(engine)
    del engine.optimizer.averaged_gradients
    with pytest.raises(RuntimeError, match="has no averaged_gradients"):
        scalekeeper.deepspeed.attach(engine)


def test_internals_that_it_does_not_recognise_are_refused():
    in_engine(1, unrecognised)


def example(rank):
    import seq2seq_deepspeed

    with contextlib.redirect_stdout(io.StringIO()) as out:
        seq2seq_deepspeed.main("25")
    return out.getvalue()


def test_the_seq2seq_example_trains_only_with_the_plug_in():
    said = in_engine(3, example)[0]
    print(said)
    assert "stopped at step 8, 7 skipped: Current loss scale already at minimum" in said
    first, last, scale = re.search(r"loss (\S+) to (\S+) .* scale (\S+)", said).groups()
    assert float(last) < 0.7 * float(first)
    assert float(scale) < 1
