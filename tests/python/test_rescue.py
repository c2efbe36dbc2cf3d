"""`GradScaler(model=..., rescue=True)` on one rank."""

import copy
import json
from collections import OrderedDict

import pytest
import scalekeeper
import torch
import torch.nn.functional as F
from helpers import NAN, needs_masters, snippet, step_on, warnings_logged
from origin_models import (
    Function,
    Gated,
    Loud,
    inputs,
    linear,
    loss_of,
    masked_row,
    network,
    on_cpu_and,
    plain,
    root_of_zero,
    skips,
    train,
)
from scalekeeper import GradScaler, TrainingFailed, use_master_weights
from torch import nn
from torch.utils.checkpoint import checkpoint

on_devices = on_cpu_and(pytest.mark.gpu)


def chain():
    """The values stay large until `down`."""
    layers = {"pre": linear(100), "up": linear(3000), "act": nn.ReLU(), "down": linear(1e-5)}
    return nn.Sequential(OrderedDict(layers))


class Residual(nn.Module):
    """Its own sum overflows, and it holds much that does not."""

    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Sequential(plain(), plain()) for _ in range(2))
        for branch in (self.left, self.right):
            branch[1].bias.data[0] = 40000

    def forward(self, x):
        return F.layer_norm((self.left(x) + self.right(x)).float(), (16,))


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = linear(400), linear(400)

    def forward(self, x):
        return x + (self.q(x) @ self.k(x).T / 1e5).softmax(-1) @ x


class Checkpointed(Loud):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


REGIONS = {
    "layer": (Loud, ["middle.up"]),
    "downstream": (chain, ["middle.up", "middle.down"]),
    "gated product": (Gated, ["middle"]),
    "scores": (Scores, ["middle"]),
    "residual": (Residual, ["middle.right.1"]),
    "two": (lambda: nn.Sequential(Loud(), plain(), Loud()), ["middle.0.up", "middle.2.up"]),
    "checkpointed": (Checkpointed, ["middle.up"]),
    "absorbed only forward": (
        lambda: Function(lambda x: x + ((x * 0 + 300).square() * x).clamp(-1, 1)),
        ["middle"],
    ),
}


def rescuing(model, device="cpu", **options):
    """With a scale at which no gradient overflows, so that every skip is the forward pass's."""
    return GradScaler(device, 2.0**-4, max_scale=2.0**-4, model=model, rescue=True, **options)


@on_devices
@pytest.mark.parametrize("name", [name for name in REGIONS if "absorbed" not in name])
def test_the_smallest_region_moves_and_training_goes_on(name, device):
    middle, expected = REGIONS[name]
    model = network(middle, device)
    start, scaler = copy.deepcopy(model.state_dict()), rescuing(model, device)
    with warnings_logged() as said:
        train(model, scaler, 12, optimizer=torch.optim.Adam(model.parameters(), 1e-4, fused=True))
    assert list(scaler.fp32_modules) == expected
    assert skips(scaler) == 1
    assert len([line for line in said if "Training goes on, with" in line]) == 1
    assert list(model.state_dict()) == list(start)
    assert not model.last.weight.equal(start["last.weight"])


def test_an_overflow_that_spoils_only_the_gradients():
    model = network(REGIONS["absorbed only forward"][0])
    scaler = GradScaler("cpu", model=model, rescue=True)
    train(model, scaler, 60)
    assert list(scaler.fp32_modules) == ["middle"] and not scaler.last_step.skipped


@on_devices
def test_an_overflow_that_begins_in_mid_run_costs_one_step(device, tmp_path):
    model = network(Loud, device)
    model.middle.up.weight.data /= 1000
    scaler = rescuing(model, device, record=tmp_path / "run.jsonl")
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    train(model, scaler, 30, optimizer=optimizer)
    assert not scaler.fp32_modules
    model.middle.up.weight.data *= 1000
    train(model, scaler, 10, optimizer=optimizer)
    assert list(scaler.fp32_modules) == ["middle.up"] and skips(scaler) == 1
    lines = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    assert {"scalekeeper": 1, "rescue": ["middle.up"], "at_step": 31} in lines


def test_bad_data_does_not_delay_a_rescue():
    model = network(plain)
    scaler = rescuing(model)
    train(model, scaler, 100, lambda step: NAN if step % 4 == 0 else 1)
    assert not scaler.fp32_modules
    train(model, scaler, 2, lambda step: 1e3 if step == 1 else 1)
    assert "attention" in scaler.fp32_modules


@needs_masters
@pytest.mark.parametrize("middle", [Loud, chain, Gated])
def test_fp16_weights_stay_fp16(middle):
    model = network(middle).half()
    optimizer = torch.optim.Adam(model.parameters(), 1e-7)
    use_master_weights(optimizer, model)
    scaler = rescuing(model)
    train(model, scaler, 8, optimizer=optimizer)
    assert scaler.fp32_modules and skips(scaler) == 1
    assert {each.dtype for each in model.state_dict().values()} == {torch.float16}


@pytest.mark.parametrize("given", ["wrapper", "inner"])
def test_a_compiled_model(given):
    inner = network(Loud)
    model = torch.compile(inner, backend="aot_eager", fullgraph=torch.__version__ >= "2.11")
    scaler = rescuing(model if given == "wrapper" else inner)
    train(model, scaler, 8)
    assert list(scaler.fp32_modules) == ["middle.up"] and skips(scaler) <= 2
    torch.compiler.reset()


def test_a_model_whose_own_code_narrows_again():
    class Narrowing(Loud):
        def forward(this, x):
            x = this.pre(x.repeat(1, 2))
            return this.norm(this.up(x).to(x.dtype))

    torch.manual_seed(0)
    scaler = rescuing(model := Narrowing())
    train(model, scaler, 5)
    assert skips(scaler) == 1 and loss_of(model).isfinite()


def test_a_model_whose_forward_is_never_called():
    model = nn.ModuleDict({"body": network(Loud)[:3], "head": nn.Linear(16, 1)})
    scaler, optimizer = rescuing(model), torch.optim.SGD(model.parameters(), 1e-4)
    for step in range(5):
        with torch.autocast("cpu", torch.float16):
            loss = model["head"](model["body"](inputs(step))).float().square().mean()
        step_on(scaler, optimizer, loss)
    assert list(scaler.fp32_modules) == ["body.middle.up"] and skips(scaler) == 1


@pytest.mark.parametrize(
    ("middle", "factor"),
    [
        (plain, NAN),
        (masked_row, 1),
        (root_of_zero, 1),
        (lambda: nn.Sequential(Loud(), masked_row()), 1),
        (lambda: nn.Sequential(Loud(), root_of_zero()), 1),
        (lambda: Function(lambda x: (x + 100).exp()), 1),
    ],
)
def test_what_fp32_cannot_cure_fails_and_moves_nothing(middle, factor):
    model = network(middle)
    scaler = GradScaler("cpu", model=model, rescue=True)
    with pytest.raises(TrainingFailed) as caught:
        train(model, scaler, 400, lambda step: factor)
    assert not scaler.fp32_modules and "rescue=True" not in str(caught.value)
    assert not any("forward" in vars(module) for module in model.modules())


def test_the_checkpoint_has_the_list_and_a_reset_keeps_it(tmp_path):
    model = network(Loud)
    scaler = rescuing(model)
    train(model, scaler, 3)
    torch.save(scaler.state_dict(), tmp_path / "scaler.pt")
    state = torch.load(tmp_path / "scaler.pt", weights_only=True)
    scaler.reset()
    assert list(scaler.fp32_modules) == ["middle.up"]

    resumed = network(Loud)
    again = GradScaler("cpu", model=resumed)
    again.load_state_dict(state)
    assert loss_of(resumed).isfinite() and again.state_dict()["fp32_modules"] == ["middle.up"]

    other = GradScaler("cpu", model=network(plain))
    before = other.state_dict()
    with pytest.raises(ValueError, match=r"middle\.up"):
        other.load_state_dict(state)
    assert other.state_dict() == before

    without_model = GradScaler("cpu")
    with warnings_logged() as said:
        without_model.load_state_dict(state)
    assert "keep_in_fp32" in said[0]
    assert without_model.state_dict()["fp32_modules"] == ["middle.up"]


def test_the_manual(capsys):
    model = network(Loud)
    names = {"torch": torch, "scalekeeper": scalekeeper, "device": "cpu", "model": model}
    names |= {"compute_loss": loss_of, "batch": 0}
    exec(snippet("docs/nan.md", "locate"), names)
    assert 'overflowed in "middle.up"' in capsys.readouterr().out
    exec(snippet("docs/nan.md", "rescue"), names)
    train(model, names["scaler"], 3)
    names["model"] = network(Loud)
    exec(snippet("docs/nan.md", "keep"), names)
    assert loss_of(names["model"]).isfinite()
