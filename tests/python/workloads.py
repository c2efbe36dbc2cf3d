"""Drives a scaler with made-up gradients that are really rounded to fp16 at the scale in use."""

import math
import random
import statistics
from dataclasses import dataclass

import scalekeeper
import torch

SHAPE = torch.exp2(-torch.randn(256, generator=torch.Generator().manual_seed(0)).abs() * 2.5 - 4)
SHAPE[0] = 1


@dataclass
class Batch:
    largest: float  # Of the true gradients. NaN: they are NaN at any scale.
    loss: float = 2.0
    unseen: float = 1.0  # An activation's gradient is this much larger.
    fp32_only: float = 0.0  # The gradient of a parameter that never passes through fp16.


@dataclass
class Outcome:
    lost: int  # Skipped batches that some scale would have served.
    flushed: float  # Mean share of the values that rounded to zero, over applied steps.
    lowered_without_a_skip: int


class Counting(torch.optim.Optimizer):
    steps = 0

    def step(self, closure=None):
        self.steps += 1


def noise(seed):
    generator = random.Random(seed)
    return lambda octaves=0.3: 2 ** generator.gauss(0, octaves)


def play(scaler, batches):
    p, q = torch.nn.Parameter(torch.zeros(256)), torch.nn.Parameter(torch.zeros(1))
    optimizer, lost, lowered, shares = Counting([p, q], {}), 0, 0, []
    for batch in batches:
        scaler.scale(torch.tensor(batch.loss))
        scale, before = scaler.get_scale(), optimizer.steps
        p.grad = (SHAPE * (batch.largest * scale)).half().float()
        q.grad = torch.tensor([batch.fp32_only * scale])
        if batch.unseen > 1 and batch.largest * scale * batch.unseen >= 65520:
            p.grad.fill_(math.nan)  # An Inf upstream reaches the parameters as NaN.
        share = (p.grad == 0).float().mean().item()
        scaler.step(optimizer)
        scaler.update()
        applied = optimizer.steps > before
        lost += not applied and not math.isnan(batch.largest)
        lowered += applied and scaler.get_scale() < scale
        if applied and batch.largest > 0:
            shares.append(share)
    return Outcome(lost, statistics.fmean(shares or [1]), lowered)


def assert_no_regret(batches, flushed_at_most=1.0):
    ours, theirs = (
        play(make("cpu"), batches) for make in (scalekeeper.GradScaler, torch.amp.GradScaler)
    )
    assert ours.lost <= 2 * theirs.lost + 10, (ours, theirs)
    assert ours.flushed <= min(theirs.flushed + 0.02, flushed_at_most), (ours, theirs)
    assert ours.lowered_without_a_skip == 0, ours
