"""The record says what became of each step."""

import contextlib
import json
import subprocess

import pytest
from helpers import DEVICE, INF, lone_weight, needs_device, step_on, warnings_logged
from scalekeeper import GradScaler


@pytest.mark.parametrize("path", ["/dev/full", "/no/such/folder/run.jsonl"])
def test_a_record_that_cannot_be_written_costs_one_warning(path):
    (weight, optimizer), scaler = lone_weight(), GradScaler("cpu", record=path)
    with warnings_logged() as said:
        for _ in range(5):
            step_on(scaler, optimizer, weight.sum())
    assert (len(said), weight[0]) == (1, -5)


def test_results_metrics_and_the_record_tell_optimizers_apart(tmp_path):
    (bad, first), (good, second) = lone_weight(), lone_weight()
    scaler = GradScaler("cpu", record=tmp_path / "run.jsonl")
    scaler.scale(bad.sum() * INF + good.sum()).backward()
    scaler.step(first)
    scaler.step(second)
    scaler.update()
    assert scaler.last_step == scaler.last_step_of(second)
    assert (scaler.last_step.optimizer, scaler.last_step_of(first).skipped) == (1, True)
    assert scaler.metrics()["scalekeeper/optimizer_0/skipped"] == 1
    assert scaler.metrics()["scalekeeper/optimizer_1/grad_norm"] == 2
    lines = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    told = [(line["step"], line["optimizer"], line["skipped"]) for line in lines]
    assert told == [(1, 0, True), (1, 1, False)]


def raising(scaler, optimizer, updates=True):
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), contextlib.suppress(ZeroDivisionError):
        scaler.step(optimizer)
    if updates:
        scaler.update()


def in_order(*calls):
    def finish(scaler, optimizer):
        for call in calls:
            if call == "optimizer":
                optimizer.step()
            else:
                getattr(scaler, call)(*([] if call == "update" else [optimizer]))

    return finish


ENDINGS = {
    "the optimizer raises": raising,
    "it raises, and no update comes": lambda *both: raising(*both, updates=False),
    "no step": in_order("unscale_", "update"),
    "a step by hand": in_order("unscale_", "optimizer", "update"),
    "a step after the update": in_order("unscale_", "update", "step"),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param(DEVICE, marks=[pytest.mark.gpu, needs_device])]
)
def test_a_step_is_recorded_as_applied_only_if_the_weights_moved(device, fused, ending, tmp_path):
    weight, optimizer = lone_weight(device=device, fused=fused)
    scaler, positions = GradScaler(device, record=tmp_path / "run.jsonl"), [0]
    for step in range(12):
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        (ENDINGS[ending] if step in (6, 7, 9) else in_order("step", "update"))(scaler, optimizer)
        positions.append(weight[0].item())
    scaler.synchronize()
    lines = list(map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines()))
    stayed = [positions[n] == positions[n + 1] for n in range(12)]
    assert [(line["step"], line["skipped"]) for line in lines] == list(enumerate(stayed, 1))
    assert {line["reason"] for line in lines if line["skipped"]} <= {"optimizer_did_not_step"}


def test_a_last_step_that_never_came_is_recorded_when_the_scaler_goes(tmp_path):
    (weight, optimizer), scaler = lone_weight(), GradScaler("cpu", record=tmp_path / "run.jsonl")
    scaler.scale(weight.sum()).backward()
    ENDINGS["no step"](scaler, optimizer)
    del scaler
    assert json.loads((tmp_path / "run.jsonl").read_text())["reason"] == "optimizer_did_not_step"


@pytest.mark.parametrize("ending", ["the optimizer raises", "no step"])
def test_explain_says_that_the_optimizer_does_not_run(ending, tmp_path):
    (weight, optimizer), scaler = lone_weight(), GradScaler("cpu", record=tmp_path / "run.jsonl")
    for _ in range(30):
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        ENDINGS[ending](scaler, optimizer)
    said = subprocess.run(["scalekeeper", "explain", tmp_path / "run.jsonl"], capture_output=True)
    assert said.stdout.startswith(b"stalling: The gradients are finite, but the optimizer does not")
