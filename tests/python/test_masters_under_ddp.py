"""Master weights under DDP, in real processes."""

import contextlib
import itertools

import scalekeeper
import torch
from helpers import loss_of, mlp, needs_masters, on_ranks, step_on, weights
from scalekeeper import GradScaler
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel

pytestmark = needs_masters


class Mixed(torch.nn.Module):
    """An fp32 head, a layer that is not always used, and a gain that is promoted to fp32."""

    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.optional = (torch.nn.Linear(8, 8).half().to(dtype) for _ in range(2))
        self.gain = torch.nn.Parameter(torch.ones(8, dtype=dtype))
        self.head = torch.nn.Linear(8, 1)

    def forward(self, inputs, use_all):
        hidden = self.first(inputs.to(self.gain.dtype)).tanh()
        hidden = self.optional(hidden) if use_all else hidden
        return (self.head(hidden.float()) * self.gain).square().mean()


def trained(rank, dtype, no_sync, bucket_view):
    model = DistributedDataParallel(
        Mixed(dtype), find_unused_parameters=True, gradient_as_bucket_view=bucket_view
    )
    optimizer = scalekeeper.use_master_weights(torch.optim.SGD(model.parameters(), 0.05), model)
    scaler, random = GradScaler("cpu", 256), torch.Generator().manual_seed(rank)
    for _ in range(4):
        model.zero_grad()
        for micro in range(4):
            inputs = torch.randn(6, 8, generator=random)
            with model.no_sync() if no_sync and micro < 3 else contextlib.nullcontext():
                loss = model(inputs, micro % 2 == 0)
                if micro == 3:
                    with torch.no_grad():  # As for a reference model. DDP then looks unsynced.
                        model(inputs, True)
                scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return weights(model)


def in_every_set_up(rank):
    results = []
    for set_up in itertools.product([False, True], repeat=2):
        results.append(trained(rank, torch.float16, *set_up))
        exact = trained(rank, torch.float32, *set_up)
        torch.testing.assert_close(results[-1], exact, atol=1e-3, rtol=0, msg=str(set_up))
    return torch.stack(results)


def test_every_micro_batch_is_averaged():
    assert torch.equal(*on_ranks(2, in_every_set_up))


def unfrozen_by_wrapping_anew(rank):
    net, scaler = mlp().half(), GradScaler("cpu", 256)
    net[0].requires_grad_(False)
    for _ in range(2):
        model = DistributedDataParallel(net)
        optimizer = scalekeeper.use_master_weights(torch.optim.SGD(net.parameters(), 0.01), model)
        for step in range(3):
            step_on(scaler, optimizer, loss_of(model, 2 * step + rank))
        net.requires_grad_(True)
    return net[0].weight.tolist()


def test_the_model_can_be_wrapped_anew():
    first, second = on_ranks(2, unfrozen_by_wrapping_anew)
    assert first == second != mlp().half()[0].weight.tolist()


def masters_with_uneven_inputs(rank):
    model = DistributedDataParallel(mlp().half(), find_unused_parameters=True)
    optimizer = scalekeeper.use_master_weights(torch.optim.SGD(model.parameters(), 0.01), model)
    scaler = GradScaler("cpu", 256)
    with Join([model, scaler]):
        for step in range(2 + 3 * rank):
            optimizer.zero_grad()
            with model.no_sync():
                scaler.scale(loss_of(model, step)).backward()
            scaler.scale(loss_of(model, rank)).backward()
            scaler.step(optimizer)
            scaler.update()
    for step in range(60):
        step_on(scaler, optimizer, loss_of(model, 2 * step + rank))
    return weights(model).tolist()


def test_master_weights_add_no_collective_that_a_joined_rank_would_miss():
    first, second = on_ranks(2, masters_with_uneven_inputs)
    assert first == second != weights(mlp().half()).tolist()
