"""Runs that PyTorch's scaler trains, runs that nothing can, and what the user is told."""

import json
import logging
import pickle
import subprocess

import forward_overflow
import pytest
import torch
from helpers import NAN, lone_weight, loss_of, mlp, snippet, step_on, step_with, train, weights
from scalekeeper import GradScaler, TrainingFailed
from torch.nn import functional


def test_a_gan_with_one_scaler():
    generator, critic = mlp(1), torch.nn.Sequential(torch.nn.Linear(1, 8), mlp(2))
    optimizers = [torch.optim.Adam(net.parameters(), 3e-3) for net in (critic, generator)]
    scaler = GradScaler("cpu", 2.0**30)
    for _ in range(200):
        with torch.autocast("cpu", torch.float16):
            fake = generator(torch.randn(32, 8))
            real = critic(2 + 0.5 * torch.randn(32, 1)).float()
            loss = (functional.softplus(-real) + functional.softplus(critic(fake.detach()))).mean()
        optimizers[0].zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizers[0])
        with torch.autocast("cpu", torch.float16):
            loss = functional.softplus(-critic(fake).float()).mean()
        step_on(scaler, optimizers[1], loss)
    assert fake.mean().item() == pytest.approx(2, abs=1)
    assert scaler.metrics()["scalekeeper/skips"] < 10


@pytest.mark.parametrize("settings", [{}, {"growth_interval": 2000}])
def test_a_masked_logit_makes_the_loss_infinite_and_still_trains(settings, caplog):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 5)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scaler = GradScaler("cpu", 2.0**32, **settings)
    for _ in range(100):
        inputs = torch.randn(64, 4)
        with torch.autocast("cpu", torch.float16):
            logits = model(inputs).float().masked_fill(torch.arange(5) == 4, -torch.inf)
        loss = functional.cross_entropy(logits, inputs.argmax(1), label_smoothing=0.1)
        step_on(scaler, optimizer, loss)
    assert loss.isinf()
    assert (logits.argmax(1) == inputs.argmax(1)).float().mean() > 0.85
    assert caplog.text.count("loss_not_finite") == 1


def test_empty_micro_batches():
    model, scaler = mlp(), GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(100):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(0, 8)).mean()).backward()
        scaler.scale(loss_of(model, step) * (1 if step < 50 else 100)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert loss_of(model, 0) < loss_of(mlp(), 0) / 3


def test_lora_adapters_on_a_frozen_fp16_model():
    torch.manual_seed(0)
    base = torch.nn.Linear(8, 1).half().requires_grad_(False)
    down, up = torch.nn.Linear(8, 2, bias=False), torch.nn.Linear(2, 1)
    torch.nn.init.zeros_(up.weight)
    optimizer = torch.optim.AdamW([*base.parameters(), *down.parameters(), *up.parameters()], 0.03)

    def model(inputs):
        return base(inputs) + up(down(inputs))

    before = loss_of(model, 0)
    train(GradScaler("cpu"), model, optimizer, range(100))
    assert loss_of(model, 0) < 0.7 * before


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_max_norm_matches_clip_grad_norm(fused, unscale):
    ours, plain = mlp(), mlp()
    scaler = GradScaler("cpu", 1024, max_norm=0.8)
    optimizers = [torch.optim.SGD(net.parameters(), 0.02, fused=fused) for net in (ours, plain)]
    clipped = []
    for step in range(40):
        inputs = torch.randn(4, 8)
        for optimizer in optimizers:
            optimizer.zero_grad()
        scaler.scale((ours(inputs) - step % 2).square().mean()).backward()
        if unscale:
            scaler.unscale_(optimizers[0])
        scaler.step(optimizers[0])
        scaler.update()
        (plain(inputs) - step % 2).square().mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.8).item()
        optimizers[1].step()
        assert scaler.last_step.grad_norm == pytest.approx(norm, rel=1e-4)
        clipped.append(norm > 0.8)
    assert 0 < sum(clipped) < 40
    torch.testing.assert_close(weights(ours), weights(plain))


def test_a_hopeless_run_raises_with_the_cause_and_the_name_until_reset():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = GradScaler("cpu", model=model, patience=3)
    train(scaler, model, optimizer, range(30))
    scale, before = scaler.get_scale(), weights(model)
    with pytest.raises(TrainingFailed, match=r'"0\.weight".*forward pass') as raised:
        for step in range(3):
            step_on(scaler, optimizer, loss_of(model, step) * NAN)
    assert pickle.loads(pickle.dumps(raised.value)).cause == "nonfinite_loss"
    assert (scaler.state, scaler.get_scale(), scaler.last_step.skipped) == ("failed", scale, True)
    with pytest.raises(TrainingFailed):
        train(scaler, model, optimizer, [0])
    assert torch.equal(weights(model), before)
    scaler.reset()
    train(scaler, model, optimizer, range(30))
    assert not torch.equal(weights(model), before)


def test_the_guard_checks_and_skips_without_a_scale(caplog):
    model, scaler = mlp().bfloat16(), GradScaler(guard=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loss = loss_of(model, 0, dtype=torch.bfloat16)
    assert scaler.scale(loss) is loss
    step_on(scaler, optimizer, loss)
    assert not scaler.last_step.skipped
    before = weights(model)
    step_on(scaler, optimizer, (model[0].bias * 0).sqrt().sum())
    assert scaler.last_step.reason == "nonfinite_gradients"
    assert torch.equal(weights(model), before)
    assert "parameter 1 of group 0, of shape (16,)" in caplog.messages[0]
    assert "cale" not in caplog.messages[0]


def test_a_healthy_run_is_quiet_unless_asked(caplog):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    train(GradScaler("cpu", 2.0**30), model, optimizer, range(60))
    assert caplog.messages == []
    with caplog.at_level(logging.INFO, "scalekeeper"):
        train(scaler := GradScaler("cpu", 2.0**30), model, optimizer, range(60))
    assert "normal while warmup" in caplog.messages[0]
    metrics = scaler.metrics()
    assert {type(value) for value in metrics.values()} == {float}
    assert (metrics["scalekeeper/steps"], metrics["scalekeeper/diverging"]) == (60, 0)


def test_the_record_feeds_explain(tmp_path):
    def explained():
        command = ["scalekeeper", "explain", "--json", tmp_path / "run.jsonl"]
        answer = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)
        return answer["verdict"], answer["skipped_steps"], answer["final_scale"]

    scaler = GradScaler("cpu", patience=4, record=tmp_path / "run.jsonl")
    _, optimizer = lone_weight()
    for step in range(30):
        step_with(scaler, optimizer, NAN if step == 9 else 0.1, loss=3 - step / 20)
    assert explained() == ("healthy", 1, scaler.get_scale())
    with pytest.raises(TrainingFailed):
        for _ in range(4):
            step_with(scaler, optimizer, NAN, NAN)
    assert explained() == ("nonfinite_loss", 4, scaler.get_scale())
    assert all(json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines())


def test_the_forward_overflow_example(capsys):
    forward_overflow.main()
    theirs, ours = capsys.readouterr().out.split("scalekeeper.GradScaler")
    assert "step 300: loss nan, scale 0\n" in theirs
    assert "stopped at step 132: nonfinite_loss" in ours


@pytest.mark.parametrize(
    ("page", "name"),
    [
        ("README.md", "line"),
        ("README.md", "loop"),
        ("docs/python.md", "scheduler"),
        ("docs/bf16.md", "guard"),
        ("docs/python.md", "masters"),
    ],
)
def test_the_loops_in_the_docs(page, name):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scope = {
        "torch": torch,
        "device": "cpu",
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99),
        "batches": range(60),
        "compute_loss": loss_of,
    }
    exec("import scalekeeper\n" + snippet(page, name), scope)
    if name == "line":
        train(scope["scaler"], model, optimizer, range(60))
    assert loss_of(model, 0) < loss_of(mlp(), 0) / 2
