"""Real processes, on gloo over loopback."""

import contextlib
import copy
import logging
import logging.handlers
import pickle
from unittest import mock

import pytest
import scalekeeper
import torch
import torch.distributed as dist
from helpers import (
    INF,
    NAN,
    loss_of,
    mlp,
    needs_fsdp2,
    on_ranks,
    sharded,
    snippet,
    step_on,
    train,
    weights,
)
from scalekeeper import GradScaler, TrainingFailed
from torch.distributed.algorithms import JoinHook
from torch.nn.parallel import DistributedDataParallel

GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def messages():
    handler = logging.handlers.BufferingHandler(10_000)
    logging.getLogger("scalekeeper").addHandler(handler)
    return lambda: [record.getMessage() for record in handler.buffer]


def nan_loss_on_one_rank(rank, wrap):
    said = messages()
    model = wrap(mlp())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scaler = GradScaler("cpu", model=model, patience=8)
    with mock.patch.object(dist, GATHER, wraps=getattr(dist, GATHER)) as collective:
        train(scaler, model, optimizer, range(rank, 90, 3))
    scale = scaler.get_scale()
    with pytest.raises(TrainingFailed) as raised:
        for step in range(100):
            step_on(scaler, optimizer, loss_of(model, step) * (NAN if rank == 1 else 1))
    assert scaler.get_scale() == scale
    ours = sum(
        bool(call.args) and call.args[1].dtype is torch.uint8 for call in collective.call_args_list
    )
    return str(raised.value), scale, ours, len(said())


@pytest.mark.parametrize(
    "wrap", [DistributedDataParallel, pytest.param(sharded, marks=needs_fsdp2)]
)
def test_a_nan_loss_on_one_rank_stops_all_on_the_same_step(wrap):
    results = on_ranks(3, nan_loss_on_one_rank, wrap)
    assert len({result[:3] for result in results}) == 1
    assert "step 38: training failed (nonfinite_loss)" in results[0][0]
    assert "the loss is NaN on rank 1" in results[0][0]
    assert results[0][2] == 30  # One for each step.
    assert [result[3] > 0 for result in results] == [True, False, False]  # Once for the job.


def the_readmes_loop(rank):
    model = mlp()
    scope = {"torch": torch, "scalekeeper": scalekeeper, "device": "cpu", "model": model}
    scope |= {"DistributedDataParallel": DistributedDataParallel, "compute_loss": loss_of}
    scope |= {
        "optimizer": torch.optim.Adam(model.parameters(), 0.01),
        "batches": range(rank, 120, 2),
    }
    said = messages()
    exec(snippet("docs/ranks.md", "ddp") + snippet("README.md", "loop"), scope)
    assert loss_of(model, 0) < loss_of(mlp(), 0) / 2
    return weights(model).tolist(), said()


def test_the_readmes_loop_trains_on_two_ranks_without_a_warning():
    first, second = on_ranks(2, the_readmes_loop)
    assert first == second == (first[0], [])


def losses_that_differ(rank, declared):
    """One rank has a harmless Inf for a while, and later a NaN batch."""
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    said, scaler = messages(), GradScaler("cpu", model=model if declared else None)
    with mock.patch.object(dist, GATHER, wraps=getattr(dist, GATHER)) as collective:
        for step in range(160):
            factor = NAN if (rank, step) == (1, 150) else 1 if step < 20 else 1000
            loss = loss_of(model, 2 * step + rank) * factor
            step_on(scaler, optimizer, loss + (INF if rank == 1 and step < 30 else 0))
    assert collective.call_count == (160 if declared else 0)
    return (
        scaler.get_scale(),
        scaler.metrics()["scalekeeper/skips"],
        weights(model).tolist(),
    ), said()


@pytest.mark.parametrize("declared", [False, True])
def test_replicas_stay_equal_whatever_their_losses_and_no_warning_is_lost(declared):
    (first, said_by_0), (second, said_by_1) = on_ranks(2, losses_that_differ, declared)
    assert first == second
    assert sum("loss_not_finite:" in line for line in said_by_0 + said_by_1) == 1
    assert sum("model=" in line and "process_group" in line for line in said_by_0) == (not declared)


def separate_models(rank, group, folder):
    model, record = mlp(rank), folder / (f"{rank}.jsonl" if group is False else "run.jsonl")
    said, scaler = messages(), GradScaler("cpu", 16, max_norm=5, process_group=group, record=record)
    # The last bias has the same gradient on every rank.
    loss = -model(torch.randn(16, 8) * 100**rank).mean()
    true = torch.autograd.grad(loss, model.parameters(), retain_graph=True)
    step_on(scaler, torch.optim.SGD(model.parameters(), 0), loss)
    norm = torch.cat([each.flatten() for each in true]).norm().item()
    assert scaler.last_step.grad_norm == pytest.approx(norm, rel=1e-4)
    train(scaler, model, torch.optim.Adam(model.parameters(), 0.01), range(40 + 20 * rank))
    assert loss_of(model, 0) < loss_of(mlp(rank), 0) / 2
    return len(said())


@pytest.mark.parametrize(
    ("group", "warnings", "files"),
    [(False, 0, ["0.jsonl", "1.jsonl"]), (None, 1, ["run.jsonl", "run.rank1.jsonl"])],
)
def test_separate_models_stay_apart(group, warnings, files, tmp_path):
    assert on_ranks(2, separate_models, group, tmp_path) == [warnings] * 2
    assert [len((tmp_path / name).read_text().splitlines()) for name in files] == [41, 61]


def uneven_inputs(rank, way):
    model = DistributedDataParallel(mlp())
    scaler = GradScaler("cpu", 16, model=None if way == "scaler" else model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scope = {"model": model, "scaler": scaler, "batches": range(3 + 20 * rank)}
    scope["train_step"] = lambda batch: step_on(scaler, optimizer, loss_of(model, batch))
    code = snippet("docs/ranks.md", "join")
    for _ in range(2):
        exec(code if way == "model" else code.replace("[model]", "[model, scaler]"), scope)
    train(scaler, model, optimizer, range(rank, 20, 2))
    scale = scaler.get_scale()
    step_on(scaler, optimizer, loss_of(model, 0) * (NAN if rank == 1 else 1))
    assert (scaler.get_scale() == scale) == (way != "scaler")  # The group is in use again.
    assert isinstance(copy.deepcopy(model).join_hook(), JoinHook)
    return scale, weights(model).tolist()


@pytest.mark.parametrize("way", ["model", "scaler", "both"])
def test_uneven_inputs(way):
    first, second = on_ranks(2, uneven_inputs, way)
    assert first == second
    assert first[0] > 1000


def in_pairs(rank, route):
    group = [dist.new_group(pair) for pair in ([0, 1], [2, 3])][rank // 2]
    model = DistributedDataParallel(mlp(), process_group=group)
    scaler = GradScaler(
        "cpu", 16, **({"model": model} if route == "model" else {"process_group": group})
    )
    scaler = copy.deepcopy(scaler) if route == "model" else pickle.loads(pickle.dumps(scaler))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train(scaler, model, optimizer, range(3))
    scale = scaler.get_scale()
    step_on(scaler, optimizer, loss_of(model, 0) * (NAN if rank == 3 else 1))
    return scaler.last_step.reason, scaler.get_scale() >= scale


@pytest.mark.parametrize("route", ["model", "group"])
def test_a_copied_scaler_keeps_its_subgroup(route):
    assert on_ranks(4, in_pairs, route) == [(None, True)] * 2 + [("nonfinite_loss", True)] * 2


def different_scales(rank):
    model = DistributedDataParallel(mlp())
    with pytest.raises(RuntimeError, match="different loss scales"):
        scaler = GradScaler("cpu", 16 << rank, model=model)
        train(scaler, model, torch.optim.SGD(model.parameters(), 1), [0])
    assert torch.equal(weights(model), weights(mlp()))


def test_ranks_with_different_scales_apply_nothing():
    on_ranks(2, different_scales)


def an_error_on_one_rank(rank):
    model = DistributedDataParallel(mlp())
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0),
        GradScaler("cpu", 4, model=model, growth_interval=1),
    )
    with (
        contextlib.suppress(ZeroDivisionError),
        optimizer.register_step_pre_hook(lambda *_: 1 / rank and None),
    ):
        train(scaler, model, optimizer, [0])
    train(scaler, model, optimizer, [0])
    return scaler.get_scale(), scaler.last_step.grad_norm


def test_a_rank_whose_optimizer_raised_keeps_up_with_the_scale():
    loss_of(model := mlp(), 0).backward()
    true = torch.nn.utils.clip_grad_norm_(model.parameters(), INF)
    assert on_ranks(2, an_error_on_one_rank) == [(16, pytest.approx(true.item(), rel=1e-3))] * 2


def a_parameter_outside_ddp(rank, own_optimizer):
    model, local = DistributedDataParallel(mlp()), torch.nn.Parameter(torch.zeros(1))
    groups = [[local], model.parameters()] if own_optimizer else [[local, *model.parameters()]]
    optimizers = [torch.optim.SGD(group, 0.01) for group in groups]
    scaler, scales = GradScaler("cpu", 2.0**20, max_norm=1, model=model), []
    for step in range(30):
        scaler.scale(loss_of(model, 2 * step + rank) + local.sum() * 100**rank).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        scales.append(scaler.get_scale())
    return scales, weights(model).tolist()


@pytest.mark.parametrize("own_optimizer", [False, True])
def test_replicas_keep_one_scale_when_a_parameter_is_outside_ddp(own_optimizer):
    first, second = on_ranks(2, a_parameter_outside_ddp, own_optimizer)
    assert first == second


def undeclared_with_a_local_head(rank):
    model, local = DistributedDataParallel(mlp()), torch.nn.Parameter(torch.zeros(1))
    scaler = GradScaler("cpu")
    scaler.scale(loss_of(model, rank) + local.sum()).backward()
    scaler.step(torch.optim.SGD(model.parameters(), 0.01))
    with pytest.raises(ValueError, match="pass the DDP module as model="):
        scaler.step(torch.optim.SGD([local], 0.01))


def test_a_parameter_outside_ddp_is_refused_unless_the_ranks_may_agree():
    on_ranks(2, undeclared_with_a_local_head)
