"""DDP's communication hooks, in real processes."""

import pytest
import torch
from helpers import INF, loss_of, mlp, on_ranks, snippet, step_on, weights
from scalekeeper import GradScaler, TrainingFailed
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel


def reduced_in_fp16(rank):
    model = DistributedDataParallel(mlp())
    scaler = GradScaler("cpu", guard=True, patience=1, model=model)
    scope = {"model": model, "scaler": scaler, "fp16_compress_hook": fp16_compress_hook}
    exec(snippet("docs/ranks.md", "hook"), scope)
    with pytest.raises(TrainingFailed) as raised:
        step_on(scaler, torch.optim.SGD(model.parameters(), 0.1), model(torch.ones(8)).sum() * 1e8)
    return raised.value.cause


def test_an_overflow_in_a_watched_hook_is_told_apart():
    assert on_ranks(2, reduced_in_fp16) == ["reduction_overflow"] * 2


def trained_with_powersgd(rank, bad_step, **settings):
    model = DistributedDataParallel(mlp())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    scaler = GradScaler("cpu", 4, model=model, **settings)
    for step in range(40):
        loss = loss_of(model, 2 * step + rank, dtype=torch.bfloat16)
        step_on(scaler, optimizer, loss * (INF if (step, rank) == (bad_step, 1) else 1))
    return weights(model).tolist(), scaler.metrics()["scalekeeper/skips"], scaler.get_scale()


def with_powersgd(rank):
    still = trained_with_powersgd(rank, None, min_scale=4, max_scale=4)
    moving = trained_with_powersgd(rank, None, growth_interval=3)
    assert moving[0] == pytest.approx(still[0], abs=1e-6) and moving[2] > 1000
    return trained_with_powersgd(rank, 20)[:2]


def test_powersgd_follows_the_scale_and_loses_one_step_to_a_bad_batch():
    first, second = on_ranks(2, with_powersgd)
    assert first == second and first[1] == 1
