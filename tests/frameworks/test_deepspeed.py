"""The plug-in in the real engine. `./dev test frameworks` repeats it on older releases."""

import contextlib
import io
import json
import math
import re
from importlib.metadata import version
from unittest import mock

import pytest
import scalekeeper
import torch
from deepspeed_engines import BF16, STAGES, fp16, in_engine, start, step, stock_engine
from helpers import INF, NAN, ROOT, warnings_logged

OFFLOADED = ["1 offload", "2 offload", "3 offload"]


def in_fp16(rank, stage, folder):
    # Every growth step unscales by the scale that its backward pass used.
    engine, plugin = start(stage, fp16(loss_scale_window=2, hysteresis=3))
    assert [step(engine) for _ in range(7)] == [-n / 8 for n in range(7)]
    assert float(engine.get_global_grad_norm()) == pytest.approx(0.125 * 8**0.5)
    assert plugin.last_step.grad_norm == pytest.approx(0.125 * 8**0.5)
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

    stock = stock_engine(stage, fp16(initial_scale_power=5))
    step(stock, 0)
    stock.save_checkpoint(f"{folder}/stock")
    engine, plugin = start(stage, fp16())
    engine.load_checkpoint(f"{folder}/stock")
    assert plugin.get_scale() == 32
    assert [step(engine) for _ in range(3)] == [0, -1 / 8, -2 / 8]
    assert plugin.get_scale() > 32  # It is still in charge, and searches upward.

    stock.load_checkpoint(f"{folder}/ours")
    assert (stock.optimizer.loss_scale, step(stock)) == (1024, -7 / 8)
    return str(raised.value)


@pytest.mark.parametrize("stage", [*STAGES, *OFFLOADED])
def test_fp16(stage, tmp_path):
    first, second = in_engine(2, in_fp16, stage, tmp_path)
    assert first == second
    assert "step 20: training failed (nonfinite_loss)" in first
    assert "the loss is NaN on rank 1" in first


def loading_a_released_state(rank, folder):
    states = json.loads((ROOT / "tests/data/released/state_dicts.json").read_text())
    stored = states["measured"]["state_dict"]
    stock = stock_engine("2", fp16())
    step(stock, 0)
    stock.save_checkpoint(folder, client_state={"scalekeeper": stored["scalekeeper"]})
    engine, plugin = start("2", fp16())
    engine.load_checkpoint(folder)
    assert plugin.get_scale() == engine.optimizer.loss_scale == stored["scale"]
    assert plugin.metrics()["scalekeeper/steps"] > 1


def test_a_checkpoint_of_the_first_release_opens(tmp_path):
    in_engine(1, loading_a_released_state, tmp_path)


def guarding(rank, stage, precision):
    engine, plugin = start(stage, precision, gradient_clipping=10)
    gradients = (0.125, NAN if rank == 1 else 0.125, 0.125, 0.125)
    assert [step(engine, gradient) for gradient in gradients] == [0, -1 / 8, -1 / 8, -2 / 8]
    assert (engine.skipped_steps, plugin.get_scale()) == (1, 1)
    assert plugin.last_step.grad_norm == pytest.approx(0.125 * 8**0.5)
    with pytest.raises(scalekeeper.TrainingFailed, match="nonfinite_gradients") as raised:
        for _ in range(32):
            step(engine, [0.125] * 7 + [NAN])
    return str(raised.value)


@pytest.mark.parametrize("stage", [*STAGES, *OFFLOADED, "1 with fp32 sums", "2 with fp32 sums"])
def test_a_nan_never_reaches_bf16_weights(stage):
    said, _ = in_engine(2, guarding, stage, BF16)
    assert "second" in said


@pytest.mark.parametrize("stage", ["0", "2", "3"])
def test_a_nan_never_reaches_fp32_weights(stage):
    said, _ = in_engine(2, guarding, stage, {})
    assert "second" in said


def under_autocast(rank, stage):
    import deepspeed

    if not hasattr(deepspeed.DeepSpeedEngine, "torch_autocast_enabled"):
        return False
    engine, plugin = start(stage, torch_autocast={"enabled": True, "dtype": "float16"})
    seen = []
    engine.module.register_forward_hook(
        lambda _, __, loss: loss.register_hook(seen.append) and None
    )
    gradients = (0.125, INF if rank == 1 else 0.125, 0.125, 0.125)
    assert [step(engine, gradient) for gradient in gradients] == [0, -1 / 8, -1 / 8, -2 / 8]
    assert seen[0] == 65536 and seen[2] < seen[1]
    assert plugin.last_step.grad_norm == pytest.approx(0.125 * 8**0.5)
    return True


@pytest.mark.parametrize("stage", ["0", "2", "3"])
def test_torch_autocast_in_fp16_is_scaled(stage):
    if not all(in_engine(2, under_autocast, stage)):
        pytest.skip("this DeepSpeed has no torch_autocast")


def accumulating(rank, stage, folder):
    monitor = {"enabled": True, "output_path": str(folder), "job_name": "job"}
    keys = {"gradient_accumulation_steps": 4, "csv_monitor": monitor, "steps_per_print": INF}
    engine, _ = start(stage, fp16(loss_scale=64), options={"record": folder / "record"}, **keys)
    return [step(engine, loss=float(n)) for n in range(9)]


@pytest.mark.parametrize("stage", ["0", "2"])
def test_with_accumulation_the_monitor_and_the_record_have_the_true_loss(stage, tmp_path):
    assert in_engine(1, accumulating, stage, tmp_path) == [[0] * 4 + [-1 / 8] * 4 + [-2 / 8]]

    def logged(name):
        [file] = (tmp_path / "job").glob(f"*{name}.csv")
        return [float(row.split(",")[1]) for row in file.read_text().splitlines()[1:]]

    recorded = [json.loads(line)["loss"] for line in (tmp_path / "record").read_text().splitlines()]
    assert recorded == [1.5, 5.5]
    if version("deepspeed") != "0.18.4":  # That one logs no loss.
        assert logged("train_loss") == recorded
    assert logged("skips") == [0, 0]


def dividing_by_hand(rank, record):
    """As the Hugging Face Trainer does."""
    engine, _ = start("2", fp16(), options={"record": record}, gradient_accumulation_steps=2)
    for loss in (1.0, 2.0):
        engine.backward(engine(0.125, loss) / 2, scale_wrt_gas=False)
        engine.step()


def test_losses_that_were_already_divided_are_summed(tmp_path):
    in_engine(1, dividing_by_hand, tmp_path / "record")
    assert json.loads((tmp_path / "record").read_text())["loss"] == 1.5


def with_a_fixed_backward(rank):
    """As the releases before 0.18.3 do, and as a later one may again."""
    engine = stock_engine("0", fp16())
    engine._running_engine_backward = True
    engine.backward = lambda loss: engine.optimizer.backward(loss)
    scalekeeper.deepspeed.attach(engine)
    return [step(engine) for _ in range(4)]


def test_an_engine_that_scales_the_loss_without_zero_is_left_to_do_so():
    assert in_engine(1, with_a_fixed_backward) == [[0, -1 / 8, -2 / 8, -3 / 8]]


def scaling_by_hand(rank):
    engine, _ = start("2", fp16())
    if not hasattr(type(engine), "scale"):
        return None
    with pytest.raises(scalekeeper.TrainingFailed, match="nonfinite_loss"):
        for gradient in [0.125] * 3 + [NAN] * 8:
            engine.scale(engine(gradient, gradient)).backward()
            engine.step()
    return engine.module.seen.tolist()


def test_engine_scale_scales_once_and_shows_the_loss():
    [weights] = in_engine(1, scaling_by_hand)
    if weights is None:
        pytest.skip("this DeepSpeed has no engine.scale")
    assert weights == [-3 / 8] * 8


class Lamb(torch.optim.SGD):
    """Takes the arguments of FusedLamb, which needs a GPU."""

    def step(self, grads=(), output_params=None, scale=1):
        for group, gradients in zip(self.param_groups, grads, strict=False):
            for weight, gradient in zip(group["params"], gradients, strict=True):
                weight.data -= gradient.float() / scale


def with_lamb(rank):
    with mock.patch("torch.optim.SGD", type("lamb", (Lamb,), {})):  # The engine goes by this name.
        engine, plugin = start("0", fp16())
    assert engine.optimizer.fused_lamb_legacy
    gradients = (0.125, INF if rank == 1 else 0.125, 0.125, 0.125)
    return [step(engine, gradient) for gradient in gradients], plugin.metrics()["scalekeeper/skips"]


def test_lamb_without_zero():
    assert in_engine(2, with_lamb) == [([0, -1 / 8, -1 / 8, -2 / 8], 1)] * 2


def window(engine, gradient=0.125, loss=1.0):
    """Three micro-batches, of which only the last may move the weights."""
    [value] = {step(engine, gradient * share, loss) for share in (0.5, 1, 1.5)}
    return value


def failing_in_a_window(rank, stage, folder):
    engine, plugin = start(
        stage, fp16(loss_scale=64), gradient_accumulation_steps=3, options={"patience": 2}
    )
    window(engine, NAN, NAN)
    for _ in range(2):
        with pytest.raises(scalekeeper.TrainingFailed):
            window(engine, NAN, NAN)
    assert (engine.micro_steps, engine.global_steps, engine.skipped_steps) == (9, 3, 3)
    engine.save_checkpoint(folder)
    plugin.reset()
    assert [window(engine) for _ in range(3)] == pytest.approx([0, -1 / 8, -2 / 8], rel=1e-2)

    for keyword, value, failed in (
        ("load_optimizer_states", False, False),
        ("load_module_only", True, False),
        ("load_optimizer_states", True, True),
    ):
        engine, plugin = start(stage, fp16(loss_scale=64), gradient_accumulation_steps=3)
        engine.load_checkpoint(folder, **{keyword: value})
        assert (plugin.state == "failed") == failed


@pytest.mark.parametrize("stage", ["0", "2", "3"])
def test_a_failure_keeps_the_windows_and_stays_with_the_optimizers_state(stage, tmp_path):
    in_engine(1, failing_in_a_window, stage, tmp_path)


def interrupted(rank, stage, precision):
    keys = {"gradient_accumulation_steps": 3, "wall_clock_breakdown": True}
    engine, _ = start(stage, precision, **keys)
    places = [
        (type(engine.basic_optimizer), "_init_group"),
        (scalekeeper._engine.Engine, "check"),
        (engine, "_take_model_step"),
    ]
    window(engine)
    move = window(engine)  # With offloading, older releases lose a micro-batch of each window.
    assert -0.13 < move < -0.08
    for done, place in enumerate(places, 2):
        with (
            mock.patch.object(*place, side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            window(engine, 4.0)
        assert window(engine) == pytest.approx(done * move, rel=2e-2)
    assert window(engine) == pytest.approx(5 * move, rel=2e-2)


@pytest.mark.parametrize(
    "stage, precision",
    [*((stage, fp16()) for stage in (*STAGES, *OFFLOADED)), ("1 with fp32 sums", BF16), ("0", {})],
    ids=str,
)
def test_an_interrupted_step_leaves_the_next_batch_right(stage, precision):
    in_engine(1, interrupted, stage, precision)


def resetting_in_a_window(rank):
    engine, plugin = start("2", fp16(loss_scale_window=1), gradient_accumulation_steps=2)
    values = [step(engine) for _ in range(3)]
    plugin.reset()
    with warnings_logged() as said:
        values += [step(engine) for _ in range(4)]
    assert "a step is dropped" in said[0]
    return values


def test_micro_batches_with_different_scales_are_never_applied():
    assert in_engine(1, resetting_in_a_window) == [[0, 0, -1 / 8, -1 / 8, -1 / 8, -1 / 8, -2 / 8]]


def with_keywords(rank, stage, precision):
    options = {"init_scale": 4, "growth_interval": 1, "max_scale": 8} if precision else {}
    engine, plugin = start(stage, precision, options={"max_norm": math.sqrt(8), **options})
    torch.optim.lr_scheduler.StepLR(engine.basic_optimizer, 10)  # It wraps the optimizer's step.
    assert [step(engine, 4.0) for _ in range(3)] == pytest.approx([0, -1, -2], rel=1e-3)
    assert plugin.get_scale() == (8 if precision else 1)


@pytest.mark.parametrize("stage, precision", [("0", fp16()), ("3", fp16()), ("0", {})], ids=str)
def test_keywords_outrank_the_config(stage, precision):
    in_engine(1, with_keywords, stage, precision)


def refusing(rank):
    attach, engine = scalekeeper.deepspeed.attach, stock_engine("2", fp16())
    for options, message in (
        ({"guard": True}, "trains in fp16"),
        ({"sharded": True}, "takes no sharded"),
        ({"enabled": False}, "do not attach"),
        ({"model": torch.nn.ReLU()}, "not the one"),
        ({"min_scale": -1}, "^min_scale is -1"),
        ({"max_norm": -1}, "^max_norm is -1"),
        ({"patients": 3}, "no keyword 'patients'"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            attach(engine, **options)
    with pytest.raises(TypeError, match="not a DeepSpeed engine"):
        attach(engine.module)
    with mock.patch("deepspeed.__version__", "0.99.0"):
        assert attach(engine, patience=3) is attach(engine)
    with pytest.raises(ValueError, match="already attached"):
        attach(engine, patience=4)
    with pytest.raises(RuntimeError, match=r"backward\(\) missing"):
        engine.step()
    assert [step(engine) for _ in range(2)] == [0, -1 / 8]

    engine = stock_engine("2", fp16())
    del engine.optimizer.averaged_gradients
    with pytest.raises(RuntimeError, match="has no averaged_gradients"):
        attach(engine)


def test_what_it_cannot_serve_is_refused_at_once():
    in_engine(1, refusing)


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
