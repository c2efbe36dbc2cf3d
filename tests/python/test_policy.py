"""The default policy is never much worse than PyTorch's rule, and its warnings are true."""

import math
import random

import pytest
import scalekeeper
import torch
from helpers import loss_of, mlp, step_on, warnings_logged
from torch.nn import functional
from workloads import Batch, assert_no_regret, noise, play

NAN = math.nan
n = noise(1)
WORKLOADS = {
    "steady": [Batch(1e-2 * n()) for i in range(3000)],
    "heavy_tails": [Batch(1e-2 * n(2)) for i in range(6000)],
    "slow_growth": [Batch(1e-3 * 2 ** (i / 400) * n()) for i in range(5000)],
    "much_unseen_range": [Batch(1e-5 * n(), unseen=2**18) for i in range(6000)],
    "rare_large_task": [Batch(n() * (1 if i % 50 == 49 else 2**-20)) for i in range(6000)],
    "every_other_batch_is_zero": [
        Batch(0, loss=0) if i % 2 else Batch(4 * n()) for i in range(500)
    ],
    "the_same_then_a_jump": [
        Batch(0, loss=0) if i % 2 else Batch((0.01 if i < 1000 else 0.16) * n())
        for i in range(2000)
    ],
    "all_values_flush": [Batch(1e3 if i < 500 else 1e-10 * n()) for i in range(20000)],
    "large_fp32_parameter": [
        Batch(NAN if i == 50 else 1e-6 * n(), fp32_only=min(3e4, 0.01 * 1.05 ** min(i, 400)))
        for i in range(2000)
    ],
    "twenty_nan_losses_in_a_row": [
        Batch(NAN, loss=NAN) if 1000 <= i < 1020 else Batch(1e-2 * n()) for i in range(3000)
    ],
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_no_regret(name):
    assert_no_regret(WORKLOADS[name])


@pytest.mark.parametrize(("share", "loss"), [(0.1, 2.0), (0.3, NAN)])
def test_batches_that_no_scale_cures_do_not_cost_the_range(share, loss):
    draw, n = random.Random(2), noise(2)
    batches = [
        Batch(NAN, loss) if draw.random() < share else Batch(1e-2 * n()) for _ in range(20000)
    ]
    assert_no_regret(batches, flushed_at_most=0.05)


def test_bad_opening_batches_are_forgotten_at_once():
    scaler = scalekeeper.GradScaler("cpu")
    play(scaler, [Batch(NAN, NAN)] * 2 + [Batch(0.1)] * 3)
    assert scaler.get_scale() >= 2**14


def test_clipping_scaled_gradients_is_named_and_does_not_drive_the_scale_up():
    def train(scaler):
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for i in range(300):
            optimizer.zero_grad()
            scaler.scale(loss_of(model, i)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # unscale_ is missing.
            scaler.step(optimizer)
            scaler.update()
        return loss_of(model, 999).item()

    with warnings_logged() as said:
        assert train(ours := scalekeeper.GradScaler("cpu")) < 3 * train(torch.amp.GradScaler("cpu"))
    assert ours.get_scale() <= 2**18
    assert "unscale_" in " ".join(said)


def policy_gradient(model, i):
    x = torch.randn(64, 16)
    log_p = functional.log_softmax(model(x).float(), 1)
    action = torch.multinomial(log_p.exp(), 1)
    reward = (action == x[:, :4].argmax(1, True)).float()
    return -(log_p.gather(1, action) * (reward - reward.mean())).mean()


def likelihood_with_learned_noise(model, i):
    x = torch.randn(64, 16)
    error = model(x).float()[:, :1] - x[:, :1] - 0.02 * torch.randn(64, 1)
    return (0.5 * (error / model.log_sigma.exp()) ** 2 + model.log_sigma).mean()


def twenty_batches_without_labels(model, i):
    x = torch.randn(64, 16)
    return functional.cross_entropy(model(x), (x[:, :4] + 2 * torch.randn(64, 4)).argmax(1)) * (
        not 500 <= i < 520
    )


@pytest.mark.parametrize(
    "task", [policy_gradient, likelihood_with_learned_noise, twenty_batches_without_labels]
)
def test_a_healthy_run_is_not_called_diverging(task):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
    scaler = scalekeeper.GradScaler("cpu")
    model.log_sigma = torch.nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with warnings_logged() as said:
        for i in range(3000):
            with torch.autocast("cpu", torch.float16):
                loss = task(model, i)
            step_on(scaler, optimizer, loss)
    assert math.isfinite(loss.item())
    assert not [line for line in said if "diverging" in line]


def test_a_long_run_of_skips_is_told_in_a_few_lines():
    with warnings_logged() as said:
        play(
            scalekeeper.GradScaler("cpu"),
            [Batch(NAN, NAN) if i > 100 and i % 3 == 0 else Batch(0.1) for i in range(3000)],
        )
    assert 1 <= len(said) <= 30
