"""The plug-in with whole models: pipelines, experts, origins, statistics and rescue."""

import copy
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import scalekeeper
import torch
import torch.distributed as dist
from deepspeed_engines import BF16, Weights, config_for, fp16, in_engine
from helpers import NAN, snippet
from torch import nn


def engine_for(model, stage, precision, groups=None, mpu=None, **keys):
    import deepspeed

    optimizer = torch.optim.SGD(groups or model.parameters(), 0.05)
    config = config_for(stage, precision, **keys)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)[0]


def batch(seed, dtype=torch.float16):
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(seed))
    return inputs.to(dtype), inputs[:, :1].abs().to(dtype)


def error_of(outputs, targets):
    return (outputs.float() - targets).square().mean()


def train(engine, seeds, dtype=torch.float16):
    for seed in seeds:
        inputs, targets = batch(seed, dtype)
        loss = error_of(engine(inputs), targets)
        engine.backward(loss)
        engine.step()
    return loss.item()


def norm_of(gradients):
    return torch.cat([each.flatten() for each in gradients]).float().norm().item()


class Gain(nn.Module):
    factor = 1.0

    def forward(self, values):
        return values * self.factor


def layers():
    torch.manual_seed(0)
    return [nn.Linear(4, 8), nn.Tanh(), Gain(), nn.Linear(8, 1)]


def in_a_pipeline(rank, stage, precision):
    import deepspeed

    dtype = torch.float16 if "fp16" in precision else torch.bfloat16
    whole, parts = nn.Sequential(*layers()), layers()
    batches = [batch(seed, dtype) for seed in range(2)]
    sum(error_of(whole(inputs.float()), targets) / 2 for inputs, targets in batches).backward()

    deepspeed.init_distributed("gloo")
    model = deepspeed.PipelineModule(parts, 2, loss_fn=error_of, partition_method="uniform")
    engine = engine_for(model, stage, precision, gradient_accumulation_steps=2)
    with pytest.raises(ValueError, match="a pipeline does not allow"):
        scalekeeper.deepspeed.attach(engine, rescue=True)
    plugin = scalekeeper.deepspeed.attach(engine, patience=4)
    losses = [engine.train_batch(iter(batches)).item()]
    true_norm = norm_of(each.grad for each in whole.parameters())
    if version("deepspeed") == "0.16.9":  # Its pipelines sum the micro-batches' gradients.
        true_norm *= 2
    assert plugin.last_step.grad_norm == pytest.approx(true_norm, rel=0.02)

    parts[2].factor = NAN
    with pytest.raises(scalekeeper.TrainingFailed, match="the loss is NaN on rank 1") as raised:
        for _ in range(8):
            engine.train_batch(iter(batches))
    assert (raised.value.origin.module, raised.value.origin.rank) == ("2", 1)
    parts[2].factor = 1.0
    plugin.reset()
    losses += [engine.train_batch(iter(batches)).item() for _ in range(8)]
    assert losses[-1] < 0.6 * losses[0]
    return plugin.metrics()


def each_pipeline(test):
    reason = "it refuses its own pipelines' backward"
    test = pytest.mark.skipif(version("deepspeed") == "0.18.4", reason=reason)(test)
    cases = [("0", fp16()), ("1", fp16()), ("0", BF16)]
    return pytest.mark.parametrize("stage, precision", cases, ids=str)(test)


@each_pipeline
def test_a_pipeline(stage, precision):
    first, second = in_engine(2, in_a_pipeline, stage, precision)
    assert first == second


def with_tied_layers(rank, stage, precision):
    import deepspeed

    inputs, targets = batch(0, torch.float16 if "fp16" in precision else torch.bfloat16)
    deepspeed.init_distributed("gloo")
    torch.manual_seed(0)
    tied, last = deepspeed.pipe.TiedLayerSpec("tied", nn.Linear, 4, 4, False), nn.Linear(4, 1)
    parts = [tied, nn.Identity(), tied, last]
    model = deepspeed.PipelineModule(parts, 2, loss_fn=error_of, partition_method="uniform")
    whole = copy.deepcopy(nn.Sequential(*[model.tied_modules["tied"]] * 2, last))
    error_of(whole(inputs.float()), targets).backward()
    plugin = scalekeeper.deepspeed.attach(engine := engine_for(model, stage, precision))
    engine.train_batch(iter([(inputs, targets)]))
    true_norm = norm_of(each.grad for each in whole.parameters())
    assert plugin.last_step.grad_norm == pytest.approx(true_norm, rel=0.02)


@each_pipeline
def test_a_tied_layer_counts_once_in_the_norm(stage, precision):
    in_engine(2, with_tied_layers, stage, precision)


def with_tensor_parallelism(rank, stage, precision):
    """Each rank has its own part of `first`, and a copy of `second`."""
    alone = [dist.new_group([each]) for each in range(2)][rank]
    mpu = SimpleNamespace(
        get_data_parallel_group=lambda: alone,
        get_data_parallel_rank=lambda: 0,
        get_data_parallel_world_size=lambda: 1,
        get_model_parallel_group=lambda: dist.group.WORLD,
        get_model_parallel_rank=lambda: rank,
        get_model_parallel_world_size=lambda: 2,
    )
    model = Weights()
    model.first.tensor_model_parallel = True
    plugin = scalekeeper.deepspeed.attach(engine := engine_for(model, stage, precision, mpu=mpu))
    norms = []
    for gradient in (0.125, [0.125] * 7 + [NAN if rank == 1 else 0.125]):
        engine.backward(engine(gradient, 1.0))
        engine.step()
        norms.append(None if plugin.last_step.skipped else plugin.last_step.grad_norm)
    assert norms == [pytest.approx(0.125 * 12**0.5), None]


@pytest.mark.parametrize(
    "stage, precision",
    [*((stage, fp16()) for stage in ("0", "1", "2 offload", "3")), ("1 fp32 sums", BF16)],
    ids=str,
)
def test_tensor_parallel_copies_count_once_in_the_norm_and_are_all_checked(stage, precision):
    in_engine(2, with_tensor_parallelism, stage, precision)


class Experts(nn.Module):
    def __init__(self):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.mixture = MoE(4, nn.Linear(4, 4), 2, ep_size=2, drop_tokens=False, use_rts=False)
        self.head = nn.Linear(4, 1)

    def forward(self, inputs):
        return self.head(self.mixture(inputs)[0])


def with_experts(rank, stage):
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

    torch.manual_seed(0)
    model = Experts()
    groups = split_params_into_different_moe_groups_for_optimizer(
        {"params": list(model.parameters()), "name": "all"}
    )
    engine = engine_for(model, stage, fp16(), groups)
    plugin = scalekeeper.deepspeed.attach(engine)

    def weights():
        return torch.cat([each.detach().float().flatten() for each in model.parameters()])

    def shared_and_own(values):
        sizes = [each.numel() for each in model.parameters()]
        own = [not getattr(each, "allreduce", True) for each in model.parameters()]
        mask = torch.tensor(own).repeat_interleave(torch.tensor(sizes))
        return values[~mask], values[mask]

    # SGD moves the weights by the gradient times its rate.
    before = weights()
    train(engine, [rank])
    shared, own = shared_and_own((weights() - before) / 0.05)
    squares = own.square().sum()
    dist.all_reduce(squares)
    true_norm = (squares + shared.square().sum()).sqrt().item()
    assert plugin.last_step.grad_norm == pytest.approx(true_norm, rel=0.02)

    # An expert that only rank 1 has overflows, and both ranks skip.
    expert = next(model.mixture.deepspeed_moe.experts.parameters())
    hook = expert.register_hook(lambda gradient: gradient + (torch.inf if rank == 1 else 0))
    before = weights()
    train(engine, [rank])
    assert plugin.last_step.skipped and torch.equal(weights(), before)
    hook.remove()
    train(engine, [rank])
    assert not torch.equal(weights(), before)
    return plugin.metrics()


@pytest.mark.parametrize("stage", ["0", "2"])
def test_a_mixture_of_experts(stage):
    first, second = in_engine(2, with_experts, stage)
    assert first == second


def overflowing():
    """Values of a million pass between two modules, and only fp32 holds them."""
    first, _, _, last = layers()
    up, down = Gain(), Gain()
    model = nn.Sequential(first, nn.Sequential(up, down), nn.BatchNorm1d(8, affine=False), last)
    return model, up, down


def locating(rank, stage):
    model, up, _ = overflowing()
    engine = engine_for(model, stage, fp16())
    scope = {"engine": engine}
    exec(snippet("docs/deepspeed.md", "attach"), scope)
    train(engine, range(3))
    statistics = model[2].running_mean.clone()
    up.factor = NAN if rank == 1 else 1.0
    with pytest.raises(scalekeeper.TrainingFailed) as raised:
        train(engine, range(40))
    assert torch.equal(model[2].running_mean, statistics)
    origin = raised.value.origin
    return origin.module, origin.phase, origin.rank


@pytest.mark.parametrize("stage", ["0", "2", "3"])
def test_a_failure_has_its_origin_and_leaves_the_statistics_alone(stage):
    assert in_engine(2, locating, stage) == [("1.0", "forward", 1)] * 2


def rescuing(rank, stage, folder):
    def start():
        model, up, down = overflowing()
        up.factor, down.factor = 2.0**20, 2.0**-20
        engine = engine_for(model, stage, fp16())
        return engine, scalekeeper.deepspeed.attach(engine, rescue=True)

    engine, plugin = start()
    loss = train(engine, [rank] * 24)
    assert plugin.fp32_modules and engine.skipped_steps < 8
    engine.save_checkpoint(folder)
    resumed, again = start()
    resumed.load_checkpoint(folder)
    assert again.fp32_modules == plugin.fp32_modules
    assert train(resumed, [rank] * 2) == train(engine, [rank] * 2) < loss
    return plugin.fp32_modules


@pytest.mark.parametrize("stage", ["0", "2"])
def test_an_overflow_is_rescued_and_stays_so_after_a_resume(stage, tmp_path):
    first, second = in_engine(2, rescuing, stage, tmp_path)
    assert first == second


def rescuing_sharded_weights(rank):
    with pytest.raises(ValueError, match="ZeRO stage 3 does not allow"):
        scalekeeper.deepspeed.attach(engine_for(overflowing()[0], "3", fp16()), rescue=True)


def test_a_rescue_is_refused_where_the_model_cannot_be_called_again():
    in_engine(1, rescuing_sharded_weights)
