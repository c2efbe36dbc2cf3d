"""Real processes, on gloo over loopback."""

import logging
import logging.handlers
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import INF, NAN, loss_of, mlp, on_ranks, snippet, step_on, train, weights
from scalekeeper import GradScaler, TrainingFailed, _meeting
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel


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
    scaler = GradScaler("cpu", model=model)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as collective:
        train(scaler, model, optimizer, range(rank, 90, 3))
    scale = scaler.get_scale()
    with pytest.raises(TrainingFailed) as raised:
        for step in range(100):
            step_on(scaler, optimizer, loss_of(model, step) * (NAN if rank == 1 else 1))
    assert scaler.get_scale() == scale
    ours = sum(call.args[1].dtype is torch.uint8 for call in collective.call_args_list)
    return str(raised.value), scale, ours, len(said())


@pytest.mark.parametrize(("wrap", "collectives"), [(DistributedDataParallel, 0), (sharded, 30)])
def test_a_nan_loss_on_one_rank_stops_all_on_the_same_step(wrap, collectives):
    results = on_ranks(3, nan_loss_on_one_rank, wrap)
    assert len({result[:3] for result in results}) == 1
    assert "step 38: training failed (nonfinite_loss)" in results[0][0]
    assert "the loss is NaN on rank 1" in results[0][0]
    assert results[0][2] == collectives
    assert [result[3] for result in results] == [8, 0, 0]  # Once for the job.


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


def bad_loss_that_one_rank_excuses(rank):
    model = DistributedDataParallel(mlp())
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-4), GradScaler("cpu")
    for step in range(40):
        loss = loss_of(model, step) * (1 if step < 20 else 1000)
        step_on(scaler, optimizer, loss + (INF if rank == 1 else 0))
    return scaler.get_scale(), scaler.last_step.skipped, weights(model).tolist()


def test_ddp_ranks_agree_when_only_one_has_a_harmless_infinite_loss():
    first, second = on_ranks(2, bad_loss_that_one_rank_excuses)
    assert first == second
    assert not first[1]


def separate_models(rank, group):
    said, model, scaler = messages(), mlp(rank), GradScaler("cpu", 2.0**24, process_group=group)
    train(scaler, model, torch.optim.Adam(model.parameters(), 0.01), range(40 + 20 * rank))
    assert loss_of(model, 0) < loss_of(mlp(rank), 0) / 2
    return said()


def test_ranks_that_train_separate_models_train():
    assert on_ranks(2, separate_models, False) == [[], []]
    first, second = on_ranks(2, separate_models, None)
    assert (len(first), second) == (1, [])
    assert "process_group=False" in first[0]


def only_the_first_rank(rank):
    _meeting.TIMEOUT = timedelta(seconds=1)
    return separate_models(rank, None) if rank == 0 else []


def test_a_rank_that_trains_alone_trains():
    assert "process_group" in on_ranks(2, only_the_first_rank)[0][0]


def uneven_inputs(rank):
    model, scaler = DistributedDataParallel(mlp()), GradScaler("cpu", 16)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scope = {"model": model, "scaler": scaler, "batches": range(3 + 20 * rank)}
    scope["train_step"] = lambda batch: step_on(scaler, optimizer, loss_of(model, batch))
    for _ in range(2):
        exec(snippet("docs/python.md", "join"), scope)
    train(scaler, model, optimizer, range(rank, 20, 2))
    return scaler.get_scale(), weights(model).tolist()


def test_uneven_inputs_train_when_the_scaler_joins_too():
    first, second = on_ranks(2, uneven_inputs)
    assert first == second
    assert first[0] > 1000


def uneven_inputs_without_the_scaler(rank):
    _meeting.TIMEOUT = timedelta(seconds=1)
    model, scaler = DistributedDataParallel(mlp()), GradScaler("cpu", 16)
    with Join([model]):
        try:
            train(scaler, model, torch.optim.SGD(model.parameters(), 0.01), range(3 + 20 * rank))
        except RuntimeError as error:
            return str(error)


def test_uneven_inputs_otherwise_raise_before_the_scales_can_differ():
    first, second = on_ranks(2, uneven_inputs_without_the_scaler)
    assert first is None
    assert "within 1 seconds" in second
    assert "process_group" in second


def reduced_in_fp16(rank):
    model = DistributedDataParallel(mlp())
    scaler = GradScaler("cpu", guard=True, patience=1)
    scope = {"model": model, "scaler": scaler, "fp16_compress_hook": fp16_compress_hook}
    exec(snippet("docs/python.md", "hook"), scope)
    with pytest.raises(TrainingFailed) as raised:
        step_on(scaler, torch.optim.SGD(model.parameters(), 0.1), model(torch.ones(8)).sum() * 1e8)
    return raised.value.cause


def test_an_overflow_in_a_watched_hook_is_told_apart():
    assert on_ranks(2, reduced_in_fp16) == ["reduction_overflow"] * 2


def a_parameter_outside_ddp(rank, own_optimizer):
    model, local = DistributedDataParallel(mlp()), torch.nn.Parameter(torch.zeros(1))
    groups = [[local], model.parameters()] if own_optimizer else [[local, *model.parameters()]]
    optimizers = [torch.optim.SGD(group, 0.01) for group in groups]
    scaler, scales = GradScaler("cpu", 2.0**20, max_norm=1), []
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
    }


def test_each_value_counts_once_whatever_the_meshes():
    expected = {
        "fsdp with tensor parallelism": (2 + 1 + 4, True),
        "pipeline stages": (2 * (1 + 2), True),
        "copies of a mesh": (2, True),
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
