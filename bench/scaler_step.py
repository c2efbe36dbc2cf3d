"""The scaler's whole cost per step, beside torch.amp.GradScaler with clip_grad_norm_.

usage: scaler_step.py [cpu|cuda] [PATTERN]

The contenders take turns on the same gradients, which are refilled before each step, and the
medians are compared. With a fused optimizer, the time of its step alone is taken off both.
"""

import logging
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import scalekeeper
import torch

Counts = list[int]
Step = Callable[[], Any]


def gpt2() -> Counts:
    rows = [1, 1, 2304, 3, 768, 1, 1, 1, 3072, 4, 3072, 1]
    return [768 * n for n in [50257, 1024, 1, 1, *rows * 12]]


def resnet50() -> Counts:
    counts, inputs = [9408, 64, 64, 2048_000, 1000], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        counts += [inputs * 4 * width, 4 * width, 4 * width]
        for _ in range(blocks):
            counts += [inputs * width, 9 * width**2, 4 * width**2, *[width] * 4, *[4 * width] * 2]
            inputs = 4 * width
    return counts


SHAPES = {
    "gpt2": gpt2(),
    "resnet50": resnet50(),
    "embedding": [7, 100_003 * 1021, 13, 1021, 3],
    "lora": [4096 * 8] * 128,
    "500x256": [256] * 500,
    "5000x256": [256] * 5000,
    "1x10": [10],
}


@dataclass(frozen=True)
class Case:
    shape: str
    clipping: str  # "off", "idle" for a norm below max_norm, or "active".
    kind: str = "fp32"  # Or "fused", "mixed", "nan" or "masters".


def cases() -> Iterator[Case]:
    for shape in SHAPES:
        for clipping in ("active", "idle", "off"):
            yield Case(shape, clipping)
    for kind in ("fused", "mixed", "nan", "masters"):
        for shape in ("gpt2", "500x256"):
            for clipping in ("active", "off"):
                yield Case(shape, clipping, kind)


class Idle(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


class Race:
    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, device
        self.max_norm = {"off": None, "idle": 1e9, "active": 1e-3}[case.clipping]
        types = {"mixed": [torch.float32, torch.bfloat16], "masters": [torch.float16]}
        dtypes = types.get(case.kind, [torch.float32])
        self.model = torch.nn.ParameterList(
            torch.zeros(count, dtype=dtypes[n % len(dtypes)], device=device)
            for n, count in enumerate(SHAPES[case.shape])
        )
        self.parameters = list(self.model)
        self.buffers = [torch.empty_like(p) for p in self.parameters]
        self.loss = torch.ones((), device=device)

    def optimizer(self, parameters: list[Any]) -> torch.optim.Optimizer:
        if self.case.kind == "fused":
            return torch.optim.AdamW(parameters, fused=True)
        return Idle(parameters, {})

    def ours(self) -> Step:
        optimizer = self.optimizer(self.parameters)
        if self.case.kind == "masters":
            scalekeeper.use_master_weights(optimizer, self.model)
        scaler = scalekeeper.GradScaler(self.device, max_norm=self.max_norm, patience=10**9)

        def step() -> None:
            scaler.scale(self.loss)
            scaler.step(optimizer)
            scaler.update()

        return step

    def pytorch(self) -> Step:
        stepped: list[Any] = self.parameters
        if self.case.kind == "masters":
            stepped = [p.detach().float() for p in self.parameters]
            for master in stepped:
                master.grad = torch.empty_like(master)
        optimizer, scaler = self.optimizer(stepped), torch.amp.GradScaler(self.device)

        def step() -> None:
            scaler.scale(self.loss)
            if stepped is not self.parameters:
                torch._foreach_copy_([master.grad for master in stepped], self.buffers)
            if self.max_norm is not None:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(stepped, self.max_norm, foreach=True)
            scaler.step(optimizer)
            scaler.update()
            if stepped is not self.parameters:
                with torch.no_grad():
                    torch._foreach_copy_(self.parameters, stepped)

        return step

    def seconds(self, step: Step) -> float:
        for parameter, buffer in zip(self.parameters, self.buffers, strict=True):
            parameter.grad = buffer.fill_(torch.nan if self.case.kind == "nan" else 20_000)
        wait: Step = torch.cuda.synchronize if self.device == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        step()
        wait()
        return time.perf_counter() - start

    def run(self) -> tuple[float, float]:
        steps = [self.ours(), self.pytorch()]
        if self.case.kind == "fused":
            steps.append(self.optimizer(self.parameters).step)
        turns = 13 if sum(SHAPES[self.case.shape]) > 1e7 else 101
        times = [[self.seconds(step) for step in steps] for _ in range(turns)][2:]
        ours, theirs, *bare = (statistics.median(column) for column in zip(*times, strict=True))
        return ours - sum(bare), theirs - sum(bare)


def main(device: str = "cpu", pattern: str = "") -> None:
    logging.disable(logging.WARNING)
    print(f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads")
    print("| Tensors | Clipping | Kind | scalekeeper, ms | PyTorch, ms | Speed-up |")
    for case in cases():
        label = f"{case.shape} | {case.clipping} | {case.kind}"
        # PyTorch's CUDA kernel does not take bf16.
        if re.search(pattern, label) and (device, case.kind) != ("cuda", "mixed"):
            ours, theirs = Race(case, device).run()
            print(f"| {label} | {1e3 * ours:.3f} | {1e3 * theirs:.3f} | {theirs / ours:.1f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
