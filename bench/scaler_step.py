"""The scaler's cost per step, beside torch.amp.GradScaler with clip_grad_norm_.

usage: scaler_step.py [cpu|cuda] [PATTERN]

The first table times the scaler alone. The contenders take turns on the same random gradients,
which are refilled before each step. With a fused optimizer, the time of its step alone is taken
off both. In the "busy" rows, other processes keep half of the cores busy.

On a GPU, the second table times whole training steps. It waits for the card only after many of
them, so that a scaler pays for any wait of its own.
"""

import contextlib
import logging
import os
import re
import statistics
import subprocess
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
    "mlp": [784 * 512, 512, 512 * 512, 512, 5120, 10],
    "500x256": [256] * 500,
    "5000x256": [256] * 5000,
    "1x10": [10],
}


@dataclass(frozen=True)
class Case:
    shape: str
    clipping: str  # "off", "idle" for a norm below max_norm, or "active".
    kind: str = "fp32"  # Or "fused", "mixed", "nan", "masters" or "busy".


def cases() -> Iterator[Case]:
    for shape in SHAPES:
        for clipping in ("active", "idle", "off"):
            yield Case(shape, clipping)
    for kind in ("fused", "mixed", "nan", "masters"):
        for shape in ("gpt2", "500x256"):
            for clipping in ("active", "off"):
                yield Case(shape, clipping, kind)
    for shape in SHAPES:
        for clipping in ("active", "off"):
            yield Case(shape, clipping, "busy")


@contextlib.contextmanager
def cores_kept_busy(count: int) -> Iterator[None]:
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", spin]))
            stack.callback(process.kill)
        yield


def seconds(step: Step, device: str, repeats: int = 1) -> float:
    wait: Step = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return (time.perf_counter() - start) / repeats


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
        spread = torch.nan if case.kind == "nan" else 4000
        self.gradients = [spread * torch.randn_like(p) for p in self.parameters]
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
        torch._foreach_copy_(self.buffers, self.gradients)
        for parameter, buffer in zip(self.parameters, self.buffers, strict=True):
            parameter.grad = buffer
        return seconds(step, self.device)

    def cells(self) -> str:
        steps = [self.ours(), self.pytorch()]
        if self.case.kind == "fused":
            steps.append(self.optimizer(self.parameters).step)
        large = sum(SHAPES[self.case.shape]) > 1e7
        turns = 13 if large else 23 if self.device == "cuda" else 101
        # A busy core costs a few milliseconds now and then, so a mean needs many of those.
        least_seconds = 4 if self.case.kind == "busy" else 0
        times: list[list[float]] = []
        with cores_kept_busy(len(os.sched_getaffinity(0)) // 2 * (self.case.kind == "busy")):
            end = time.monotonic() + least_seconds
            while len(times) < turns or time.monotonic() < end:
                times.append([self.seconds(step) for step in steps])

        def costs(average: Callable[[tuple[float, ...]], float]) -> tuple[float, float]:
            ours, theirs, *bare = map(average, zip(*times[2:], strict=True))
            return 1e3 * (ours - sum(bare)), 1e3 * (theirs - sum(bare))

        (ours, theirs), (our_mean, their_mean) = costs(statistics.median), costs(statistics.mean)
        return f"{ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} | {their_mean / our_mean:.2f}"


def training(scaler: Any, batch: int, max_norm: float | None, fused: bool) -> Step:
    """A step of AdamW on a transformer of GPT-2's size, with 85M weights and 256 tokens a row."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, 0, batch_first=True, device="cuda")
    model = torch.nn.TransformerEncoder(layer, 12)
    inputs, targets = torch.randn(2, batch, 256, 768, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=fused or None)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = torch.nn.functional.mse_loss(model(inputs).float(), targets)
        scaler.scale(loss).backward()
        if max_norm is not None:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm, foreach=True)
        scaler.step(optimizer)
        scaler.update()

    return step


def training_cells(batch: int, max_norm: float | None, fused: bool) -> str:
    steps = [
        training(scalekeeper.GradScaler("cuda", max_norm=max_norm), batch, None, fused),
        training(torch.amp.GradScaler("cuda"), batch, max_norm, fused),
        training(torch.amp.GradScaler("cuda", enabled=False), batch, None, fused),
    ]
    times = [[1e3 * seconds(step, "cuda", 15) for step in steps] for _ in range(4)][1:]
    ours, theirs, bare = map(statistics.median, zip(*times, strict=True))
    return f"{ours:.2f} | {theirs:.2f} | {bare:.2f} | {theirs / ours:.2f}"


def main(device: str = "cpu", pattern: str = "") -> None:
    logging.disable(logging.WARNING)
    print(f"torch {torch.__version__}, {device}, {torch.get_num_threads()} threads")
    print("| Tensors | Clipping | Kind | scalekeeper, ms | PyTorch, ms | Speed-up | In the mean |")
    for case in cases():
        label = f"{case.shape} | {case.clipping} | {case.kind}"
        # PyTorch's CUDA kernel does not take bf16.
        if re.search(pattern, label) and (device == "cpu" or case.kind not in ("mixed", "busy")):
            print(f"| {label} | {Race(case, device).cells()} |")
    if device != "cuda":
        return
    print("\n| Training | Clipping | AdamW | scalekeeper, ms | PyTorch, ms | Neither | Speed-up |")
    for batch in (2, 48):
        for max_norm, fused in ((1e-3, True), (None, True), (1e-3, False)):
            clipping, kind = "active" if max_norm else "off", "fused" if fused else "foreach"
            if re.search(pattern, label := f"batch of {batch} | {clipping} | {kind}"):
                print(f"| {label} | {training_cells(batch, max_norm, fused)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
