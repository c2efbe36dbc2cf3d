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
from helpers import INF, NAN, loss_of, mlp, on_ranks, snippet, step_on, train, weights
from scalekeeper import GradScaler, TrainingFailed
from torch.distributed.algorithms import JoinHook
from torch.nn.parallel import DistributedDataParallel

GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"


def messages():
    handler = logging.handlers.BufferingHandler(10_000)
    logging.getLogger("scalekeeper").addHandler(handler)
    return lambda: [record.getMessage() for record in handler.buffer]


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))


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


@pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded])
def test_a_nan_loss_on_one_rank_stops_all_on_the_same_step(wrap):
    results = on_ranks(3, nan_loss_on_one_rank, wrap)
    assert len({result[:3] for result in results}) == 1
    assert "step 38: training failed (nonfinite_loss)" in results[0][0]
    assert "the loss is NaN on rank 1" in results[0][0]
    assert results[0][2] == 30  # One for each step.
    assert [result[3] > 0 for result in results] == [True, False, False]  # Once for the job.


def inf_in_one_shard(rank, fused):
    # The last layer has one row, so its shards on ranks 1 and 2 are empty.
    model, whole = sharded(mlp()), mlp()
    optimizer = torch.optim.Adam(model.named_parameters(), 0.1, eps=1, fused=fused)
    scaler = GradScaler("cpu", 256, max_norm=0.1, patience=1, min_scale=128)
    step_on(scaler, optimizer, loss_of(model, 0))
    (loss_of(whole, 0) * 256).backward()
    norm = torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.1).item() / 256
    torch.optim.Adam(whole.parameters(), 0.1, eps=1).step()
    assert scaler.last_step.grad_norm == pytest.approx(norm, rel=1e-5)
    torch.testing.assert_close(model[0].weight.full_tensor(), whole[0].weight)

    with pytest.raises(TrainingFailed) as raised:
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, step)).backward()
            if rank == 2:
                model[0].bias.grad.to_local()[1] = INF
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(model[0].weight.full_tensor(), whole[0].weight)
    return str(raised.value)


@pytest.mark.parametrize("fused", [False, True])
def test_fsdp2_has_the_global_norm_and_an_inf_in_one_shard_skips_everywhere(fused):
    results = on_ranks(3, inf_in_one_shard, fused)
    assert len(set(results)) == 1
    assert '(first in "0.bias" at index 1 on rank 2)' in results[0]


def hybrid(rank):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "part"))
    model, whole, scaler = fully_shard(mlp(), mesh=mesh), mlp(), GradScaler("cpu", 256)
    plain = GradScaler("cpu", 256, process_group=False)
    for each, net in ((scaler, model), (plain, whole)):
        train(each, net, torch.optim.SGD(net.parameters(), 0.1), [0])
    torch.testing.assert_close(model[0].weight.full_tensor(), whole[0].weight)
    return scaler.last_step.grad_norm / plain.last_step.grad_norm


def test_replicas_of_a_shard_count_once():
    assert on_ranks(4, hybrid) == pytest.approx([1] * 4)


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


def under_fsdp(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    grid = [
        [dist.new_group(ranks) for ranks in way] for way in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
    ]
    whole, ratios = mlp(), {}
    (loss_of(whole, 0) * 16).backward()
    true = torch.nn.utils.clip_grad_norm_(whole.parameters(), INF).item() / 16
    for name in ("FULL_SHARD", "NO_SHARD", "HYBRID_SHARD"):
        for original in (False, True):
            model = FullyShardedDataParallel(
                mlp(),
                (grid[0][rank // 2], grid[1][rank % 2]) if name == "HYBRID_SHARD" else None,
                ShardingStrategy[name],
                device_id=torch.device("cpu"),
                use_orig_params=original,
            )
            optimizer, scaler = (
                torch.optim.SGD(model.parameters(), 0),
                GradScaler("cpu", 16, model=model),
            )
            train(scaler, model, optimizer, [0])
            ratios[name, original] = scaler.last_step.grad_norm / true
            with pytest.raises(ValueError, match="model="):
                train(GradScaler("cpu"), model, optimizer, [0])
    return ratios


def test_under_fsdp_each_value_counts_once_and_the_model_must_be_given():
    for ratios in on_ranks(4, under_fsdp):
        assert ratios == pytest.approx(dict.fromkeys(ratios, 1), rel=1e-4)


def without_gradients(rank):
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer, scaler = torch.optim.SGD([weight], 1), GradScaler("cpu", 4, sharded=True)
    step_on(scaler, optimizer, weight.sum() if rank == 0 else torch.ones((), requires_grad=True))
    assert (scaler.last_step.grad_norm, weight.item()) == (1, rank - 1)
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="has a gradient"):
        scaler.step(optimizer)


def test_an_empty_shard_is_fine_and_no_gradient_on_any_rank_is_an_error():
    on_ranks(2, without_gradients)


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


def on_meshes(rank):
    """For each layout: the norm, and whether an Inf on the last rank skips the step here."""
    from torch.distributed.tensor import DTensor, Shard

    grid = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))

    def outcome(meshes, **settings):
        def ones(mesh):
            plain = torch.ones(1, 1)
            return (
                DTensor.from_local(plain, mesh, [Shard(0), Shard(1)][: mesh.ndim])
                if mesh
                else plain
            )

        parameters = [torch.nn.Parameter(ones(mesh)) for mesh in meshes]
        optimizer, scaler = torch.optim.SGD(parameters, 0), GradScaler("cpu", 1, **settings)
        results = []
        for poisoned in (False, True):
            for parameter, mesh in zip(parameters, meshes, strict=True):
                parameter.grad = ones(mesh) * scaler.get_scale()
            if poisoned and (rank == 3 or (rank == 1 and len(meshes) == 1 and not settings)):
                parameters[-1].grad.to_local().fill_(INF)
            scaler.step(optimizer)
            scaler.update()
            results.append(scaler.last_step)
        return round(results[0].grad_norm ** 2), results[1].skipped

    return {
        "fsdp with tensor parallelism": outcome([grid["outer"], None, grid]),
        "pipeline stages": outcome([None, grid["inner"]], sharded=True),
        "copies of a mesh": outcome([grid["inner"]]),
        "declared copies": outcome([None, grid["inner"]], process_group=grid["outer"].get_group()),
    }


def test_each_value_counts_once_whatever_the_meshes():
    expected = {
        "fsdp with tensor parallelism": (2 + 1 + 4, True),
        "pipeline stages": (2 * (1 + 2), True),
        "copies of a mesh": (2, True),
        "declared copies": (1 + 2, True),
    }
    assert on_ranks(4, on_meshes) == [expected] * 4


def terms_of_a_sum(rank):
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh = dist.init_device_mesh("cpu", (2,))
    weight = torch.nn.Parameter(DTensor.from_local(torch.zeros(1), mesh, [Replicate()]))
    weight.grad = DTensor.from_local(torch.tensor([12.0 + 4 * rank]), mesh, [Partial()])
    scaler = GradScaler("cpu", 4, max_norm=1)
    scaler.step(torch.optim.SGD([weight], 1))
    return scaler.last_step.grad_norm, weight.full_tensor().item()


def test_partial_gradients_are_measured_by_their_sum():
    assert on_ranks(2, terms_of_a_sum) == [(7, pytest.approx(-1))] * 2


def undeclared_with_a_local_head(rank):
    model, local = DistributedDataParallel(mlp()), torch.nn.Parameter(torch.zeros(1))
    scaler = GradScaler("cpu")
    scaler.scale(loss_of(model, rank) + local.sum()).backward()
    scaler.step(torch.optim.SGD(model.parameters(), 0.01))
    with pytest.raises(ValueError, match="pass the DDP module as model="):
        scaler.step(torch.optim.SGD([local], 0.01))


def test_a_parameter_outside_ddp_is_refused_unless_the_ranks_may_agree():
    on_ranks(2, undeclared_with_a_local_head)
