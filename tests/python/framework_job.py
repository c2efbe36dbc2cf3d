"""One small training job, and what it comes to in plain PyTorch."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest
import scalekeeper
import torch
from helpers import NAN, mlp
from torch import nn


class Regression(nn.Module):
    def __init__(self, net=None):
        super().__init__()
        self.net = mlp() if net is None else net

    def forward(self, x):
        x = x.flatten(0, 1)
        prediction = self.net(x.to(next(self.parameters()).dtype))
        return {"loss": (prediction.float() - x[:, :1].float().abs()).square().mean()}


@dataclass
class Job:
    folder: Path
    precision: str = "bf16"  # Or fp16, fp32, or half for fp16 weights without autocast.
    device: str = "cpu"
    options: dict | None = field(default_factory=dict)  # None: without scalekeeper.
    model: nn.Module = field(default_factory=Regression)
    steps: int = 12
    accumulate: int = 1
    ranks: int = 1
    strategy: str = "ddp"  # Or fsdp2 or deepspeed, in a job that has a process group.
    max_norm: float = 0.5
    fused: bool = True
    bad: Any = ()  # The batches that hold a NaN.
    resume_at: int = 0
    before: Callable = lambda target: None  # Sees the target, just before attach does.
    # What came of it.
    handle: Any = None
    logs: list = field(default_factory=list)

    def __post_init__(self):
        if self.precision == "half":
            self.model.half()

    @property
    def rank(self):
        return torch.distributed.get_rank() if self.ranks > 1 else 0

    def data(self):
        count = 64 * self.accumulate * self.ranks
        x = torch.randn(count, 12, 8, generator=torch.Generator().manual_seed(0)).half().float()
        return [{"x": each * (NAN if n in self.bad else 1)} for n, each in enumerate(x)]

    def settings(self):
        """Unlike Adam, SGD shows a wrong scale or a wrong clip in the weights."""
        return {"lr": 0.05, "momentum": 0.5, "fused": self.fused}

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), **self.settings())

    def attach(self, target):
        self.before(target)
        if self.options is not None:
            record = self.folder / "record.jsonl"
            self.handle = scalekeeper.attach(target, record=record, **self.options)

    def record(self):
        lines = map(json.loads, (self.folder / "record.jsonl").read_text().splitlines())
        return [line for line in lines if "skipped" in line]

    def checkpoint(self, step):
        return self.folder / f"checkpoint-{step}"

    def weights(self):
        whole = (getattr(p, "full_tensor", p.detach)() for p in self.model.parameters())
        return torch.cat([each.detach().float().flatten().cpu() for each in whole])

    def batches(self, loader):
        """Each with whether it ends a step."""
        for n, batch in enumerate(loader):
            if self.resume_at <= n // self.accumulate < self.steps:
                yield batch, (n + 1) % self.accumulate == 0

    def deepspeed_config(self):
        return {
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 256},
            "zero_allow_untested_optimizer": True,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": self.max_norm,
            self.precision: {"enabled": True},
        }


def in_plain_fp32(job, skipped):
    """The weights, losses and norms that the job should come to, if it skips these steps."""
    plain = Job(job.folder, fused=False)
    optimizer, data = plain.optimizer(plain.model), job.data()
    losses, norms, count = [], [], job.accumulate * job.ranks
    for step in range(job.steps):
        optimizer.zero_grad()
        loss = plain.model(torch.stack([each["x"] for each in data[step * count :][:count]]))[
            "loss"
        ]
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(plain.model.parameters(), job.max_norm or 1e9).item())
        if step not in skipped:
            optimizer.step()
    return plain.weights(), losses, norms


def assert_trained_as_in_fp32(job, weights=None, scaled=False):
    record = job.record()
    skipped = {n for n, line in enumerate(record) if line["skipped"]}
    bad = {n // (job.accumulate * job.ranks) for n in job.bad}
    scaled |= job.precision in ("fp16", "half")
    assert len(record) == job.steps
    assert bad <= skipped and len(skipped - bad) <= (3 if scaled else 0)
    assert (record[-1]["loss_scale"] is not None) == scaled
    expected, losses, norms = in_plain_fp32(job, skipped)
    tolerance = {"fp32": 1e-5, "bf16": 0.06}.get(job.precision, 0.02)
    moved = (expected - Job(job.folder).weights()).norm()
    assert ((job.weights() if weights is None else weights) - expected).norm() < tolerance * moved
    for n in set(range(job.steps)) - skipped:
        assert record[n]["loss"] == pytest.approx(losses[n], rel=tolerance)
        assert record[n]["grad_norm"] == pytest.approx(norms[n], rel=2 * tolerance)
