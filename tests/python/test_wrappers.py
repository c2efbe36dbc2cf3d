"""What trainers and optimizers do with PyTorch's scaler beyond its documented loop."""

import pytest
import torch
from helpers import INF, lone_weight, step_on
from scalekeeper import GradScaler
from torch.amp.grad_scaler import OptState


class AsksForTheScaler(torch.optim.SGD):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self._step_supports_amp_scaling = True

    def step(self, closure=None, grad_scaler=None):
        (weight,) = self.param_groups[0]["params"]
        weight.data -= weight.grad / (1 if grad_scaler is None else grad_scaler.get_scale())


def test_an_optimizer_that_asks_for_the_scaler_gets_unscaled_gradients():
    weight, optimizer = lone_weight(AsksForTheScaler)
    step_on(GradScaler("cpu", max_norm=100), optimizer, weight.sum())
    assert weight.tolist() == [-1] * 4


def test_a_disabled_scaler_still_clips():
    weight, optimizer = lone_weight()
    step_on(GradScaler("cpu", enabled=False, max_norm=1), optimizer, weight.sum())
    assert weight.tolist() == pytest.approx([-0.5] * 4)


@pytest.mark.parametrize("kind", [torch.amp.GradScaler, GradScaler])
@pytest.mark.parametrize("factor", [1, INF])
def test_private_names_answer_as_pytorchs_do(kind, factor):
    (weight, optimizer), scaler = lone_weight(), kind("cpu", 8, growth_interval=5)
    scaler.scale(weight.sum() * factor).backward()
    assert sum(scaler._check_inf_per_device(optimizer).values()) == (factor == INF)
    scaler.unscale_(optimizer)
    assert scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.UNSCALED
    assert sum(scaler._found_inf_per_device(optimizer).values()) == (factor == INF)
    scaler.step(optimizer)
    scaler.update()
    assert scaler._growth_tracker == (factor == 1)

    weight.data.zero_()
    scaler._scale = torch.tensor(128.0)
    assert scaler.get_scale() == 128
    scaler._scale.fill_(32)
    step_on(scaler, optimizer, weight.sum())
    assert (scaler.get_scale(), weight.tolist()) == (32, [-1] * 4)


def test_gradients_that_are_held_across_another_optimizers_updates_follow_the_scale():
    (slow, rarely), (fast, often) = lone_weight(), lone_weight()
    scaler = GradScaler("cpu", 1, growth_interval=1)
    step_on(scaler, rarely, slow.sum() * 0)
    for _ in range(3):
        scaler.scale(slow.sum()).backward()
        step_on(scaler, often, fast.sum())
    scaler.step(rarely)
    assert slow.tolist() == fast.tolist() == [-3] * 4


def test_held_gradients_follow_the_scale_when_they_are_sparse():
    table = torch.nn.Embedding(1, 1, sparse=True, _weight=torch.zeros(1, 1))
    rarely, (fast, often) = torch.optim.SGD(table.parameters(), 1), lone_weight()
    scaler = GradScaler("cpu", 1, growth_interval=1)
    step_on(scaler, rarely, table(torch.tensor([0])).sum() * 0)
    scaler.scale(table(torch.tensor([0])).sum()).backward()
    step_on(scaler, often, fast.sum())
    scaler.step(rarely)
    assert table.weight.item() == -1
