"""Gradients of which each rank has a part, in real processes."""

import pytest
import torch
import torch.distributed as dist
from helpers import INF, loss_of, mlp, needs_fsdp2, on_ranks, sharded, step_on, train
from scalekeeper import GradScaler, TrainingFailed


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
@needs_fsdp2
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


@needs_fsdp2
def test_replicas_of_a_shard_count_once():
    assert on_ranks(4, hybrid) == pytest.approx([1] * 4)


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


@needs_fsdp2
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


@needs_fsdp2
def test_partial_gradients_are_measured_by_their_sum():
    assert on_ranks(2, terms_of_a_sum) == [(7, pytest.approx(-1))] * 2
