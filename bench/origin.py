"""What `locate` costs beside a plain pass, and what `model=` adds to a healthy step.

usage: origin.py [cpu|cuda]

The models have the shapes of distilgpt2, flan-t5-small and ResNet-50, with random weights. The
cost of `model=` is timed apart from the model's own work, whose noise would hide it.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import scalekeeper
import torch
import transformers

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cpu"
ON_GPU = DEVICE == "cuda"
# A CPU's fp16 products are so slow that they would flatter both figures.
DTYPE = torch.float16 if ON_GPU else None


def cases() -> dict[str, tuple[Any, dict[str, torch.Tensor]]]:
    tokens = torch.randint(1000, (16, 512) if ON_GPU else (2, 128), device=DEVICE)
    images = torch.randn(64 if ON_GPU else 2, 3, 224, 224, device=DEVICE)
    t5 = {"d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu"}
    return {
        "distilgpt2": (
            transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)),
            {"input_ids": tokens, "labels": tokens},
        ),
        "flan-t5-small": (
            transformers.T5ForConditionalGeneration(
                transformers.T5Config(decoder_start_token_id=0, **t5)
            ),
            {"input_ids": tokens, "labels": tokens},
        ),
        "ResNet-50": (
            transformers.ResNetForImageClassification(transformers.ResNetConfig()),
            {"pixel_values": images, "labels": images[:, 0, 0, 0].gt(0).long()},
        ),
    }


def medians(functions: list[Callable[[], Any]], rounds: int) -> list[float]:
    """In milliseconds. The functions take turns."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, taken in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            if ON_GPU:
                torch.cuda.synchronize()
            taken.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(taken[1:]) for taken in times]


def added_by_model(model: Any, batch: dict[str, torch.Tensor], **options: Any) -> float:
    """Steps that fire the model's hooks but skip its work, with the keywords and without."""
    weight = torch.nn.Parameter(torch.ones(8, device=DEVICE))
    optimizer = torch.optim.SGD([weight], 0.0, fused=True)
    leaves = list(model.children())
    for each in leaves:
        each.forward = lambda: None
    model.forward = lambda **_: [each() for each in leaves]

    def time_with(scaler: scalekeeper.GradScaler) -> float:
        def step() -> None:
            model(**batch)
            optimizer.zero_grad()
            scaler.scale(weight.sum()).backward()
            scaler.step(optimizer)
            scaler.update()

        return medians([step], 300)[0]

    plain = time_with(scalekeeper.GradScaler(DEVICE))
    return time_with(scalekeeper.GradScaler(DEVICE, model=model, **options)) - plain


def report(name: str, model: Any, batch: dict[str, torch.Tensor]) -> None:
    def loss() -> Any:
        with torch.autocast(DEVICE, DTYPE, enabled=ON_GPU):
            return model(**batch).loss

    def both_passes() -> None:
        loss().backward()
        model.zero_grad()

    plain, located = medians([both_passes, lambda: scalekeeper.locate(model, loss)], 5)
    added = [added_by_model(model, batch, replay=replay) for replay in (False, True)]
    shares = " | ".join(f"{each:.2f} ms, {100 * each / plain:.2f}%" for each in added)
    print(f"| {name} | {plain:.0f} | {located / plain:.2f} | {shares} |", flush=True)


def main() -> None:
    print("| Model | Both passes, ms | `locate`, times that | `model=` | With `replay=True` |")
    for name, (model, batch) in cases().items():
        report(name, model.to(DEVICE).train(), batch)


if __name__ == "__main__":
    main()
