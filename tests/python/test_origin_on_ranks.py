"""Origins, statistics and rescues in jobs of two ranks."""

import pytest
import torch
import torch.distributed as dist
from helpers import NAN, needs_fsdp2, on_ranks, warnings_logged, weights
from origin_models import (
    Function,
    Loud,
    loss_of,
    network,
    plain,
    root_of_zero,
    skips,
    train,
)
from scalekeeper import GradScaler, TrainingFailed, locate
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def ddp(model):
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def fsdp(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model.middle, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(tensors):
    return torch.cat([getattr(t, "full_tensor", t.clone)().detach().flatten() for t in tensors])


def locating(rank, wrap):
    found = {}
    model = wrap(network(plain))
    loss_of(model, rank).backward()
    before = whole(each.grad for each in model.parameters())
    found["healthy"] = locate(model, lambda: loss_of(model, rank))
    found["forward"] = locate(model, lambda: loss_of(model, rank, 1e3 if rank == 1 else 1))
    assert whole(each.grad for each in model.parameters()).equal(before)
    model.zero_grad()
    loss_of(model, rank).backward()
    assert whole(each.grad for each in model.parameters()).equal(before)

    model = wrap(network(lambda: nn.Sequential(plain(), root_of_zero() if rank else nn.Identity())))
    found["backward"] = locate(model, lambda: loss_of(model, rank))
    model = network(plain)
    model.middle.weight.data[-1, 0] = NAN
    model = wrap(model)
    found["weight"] = locate(model, lambda: loss_of(model, rank))
    return found


def failing(rank, wrap):
    model = wrap(network(plain))
    with pytest.raises(TrainingFailed) as caught:
        train(model, GradScaler("cpu", model=model), 200, lambda step: 1e3 if rank == 1 else 1)
    return caught.value.origin, str(caught.value)


def rescuing(rank, wrap):
    """Only rank 1's batches overflow, from step 5. Before that, one of rank 0's is NaN."""
    model = network(Loud)
    model.attention = Function(torch.clone)
    model.middle.up.weight.data /= 50
    model = wrap(model)
    scaler = GradScaler("cpu", 1.0, max_scale=1.0, model=model, rescue=True)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    factors = [1, 1, NAN, *[1] * 9] if rank == 0 else [1] * 5 + [50] * 7
    with warnings_logged() as said:
        train(model, scaler, 12, factors.__getitem__, optimizer)
    return list(scaler.fp32_modules), skips(scaler), whole(model.parameters()), said


def everything(rank, wrap):
    return locating(rank, wrap), failing(rank, wrap), rescuing(rank, wrap)


@pytest.fixture(scope="module", params=[ddp, pytest.param(fsdp, marks=needs_fsdp2)])
def results(request):
    return on_ranks(2, everything, request.param)


def test_locate_gives_every_rank_the_origin_and_its_rank(results):
    found, other = (each[0] for each in results)
    assert found == other and found["healthy"] is None
    assert (found["forward"].module, found["forward"].rank) == ("attention", 1)
    assert (found["backward"].module, found["backward"].rank) == ("middle.1", 1)
    assert (found["weight"].tensor, found["weight"].kind) == ("middle.weight", "weight")


def test_a_failure_names_the_origin_on_every_rank(results):
    for _, (origin, message), _ in results:
        assert (origin.module, origin.rank) == ("attention", 1)
        assert str(origin) in message and "on rank 1" in str(origin)


def test_all_ranks_move_the_same_modules(results):
    first, second = (each[2] for each in results)
    assert first[:2] == second[:2] == (["middle.up"], 2)
    assert first[2].equal(second[2]) and first[2].isfinite().all()
    assert len([line for line in first[3] + second[3] if "Training goes on, with" in line]) == 1


def with_a_bad_batch_on_one_rank(rank):
    model = ddp(network(lambda: nn.BatchNorm1d(16)))
    scaler = GradScaler("cpu", model=model)
    train(model, scaler, 5)
    before = whole(each.float() for each in model.buffers())
    train(model, scaler, 1, lambda step: NAN if rank == 1 else 1)
    return whole(each.float() for each in model.buffers()).equal(before)


def test_another_ranks_bad_loss_leaves_the_statistics_too():
    assert on_ranks(2, with_a_bad_batch_on_one_rank) == [True, True]


def without_a_group(rank):
    """The forward pass communicates, and only one rank sees a bad loss."""

    def communicate(x):
        dist.all_reduce(torch.ones(1))
        return x

    model = network(lambda: Function(communicate))
    with pytest.raises(ValueError, match="rescue"):
        train(model, GradScaler("cpu", model=model, rescue=True), 1)
    dist.barrier()
    scaler = GradScaler("cpu", model=model, replay=True, process_group=False)
    train(model, scaler, 20, lambda step: NAN if (rank, step) == (1, 10) else 1)
    return bool(weights(model).isfinite().all())


def test_a_replay_on_one_rank_alone_never_communicates():
    assert on_ranks(2, without_a_group) == [True, True]
