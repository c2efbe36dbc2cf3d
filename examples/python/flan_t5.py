"""Fine-tunes flan-t5-small in fp16, whose forward pass overflows. One keyword makes it train.

usage: flan_t5.py [PLOT.svg]
"""

import sys
from pydoc_data.topics import topics
from typing import Any

import scalekeeper
import torch
import transformers
from fast_half import FastHalf

NAME = "google/flan-t5-small"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 100


def load(name: str) -> Any:
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    return model.to(DEVICE).train()


def batches(name: str, steps: int) -> torch.Tensor:
    """Pieces of Python's manual, 2 by 32 tokens a step. The same 20 batches come round again."""
    text = " ".join(topics["execmodel"].split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return torch.tensor(tokens[: 20 * 64], device=DEVICE).view(20, 2, 32)[torch.arange(steps) % 20]


def loss_of(model: Any, rows: torch.Tensor) -> Any:
    """Of predicting each row's last 8 tokens."""
    return model(input_ids=rows[:, :24], labels=rows[:, 24:].contiguous()).loss


def train(model: Any, scaler: Any, data: torch.Tensor) -> list[float]:
    """Returns each step's loss. With a disabled scaler it trains in fp32."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    losses = []
    for rows in data:
        with FastHalf():  # type: ignore[no-untyped-call]
            with torch.autocast(DEVICE, torch.float16, enabled=scaler.is_enabled()):
                loss = loss_of(model, rows)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        losses.append(loss.item())
    return losses


def plot(runs: dict[str, list[float]], path: str) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(7.5, 3.4), layout="constrained")
    styles = [("0.75", 4), ("tab:blue", 1.3), ("tab:red", 1.3)]
    for row, ((label, losses), (color, width)) in enumerate(zip(runs.items(), styles, strict=True)):
        lost = [step for step, loss in enumerate(losses, 1) if loss != loss]
        label += f": {len(lost)} of {len(losses)} losses are NaN (x)" if lost else ""
        axes.plot(range(1, len(losses) + 1), losses, color=color, linewidth=width, label=label)
        axes.plot(lost, [-0.3 * row] * len(lost), "x", color=color, markersize=3.5)
    axes.set(title=f"Fine-tuning {NAME}", xlabel="step", ylabel="training loss")
    axes.set_ylim(top=axes.get_ylim()[1] * 1.25)
    axes.legend(frameon=False, loc="upper right")
    axes.spines[["top", "right"]].set_visible(False)
    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": NAME}):
        figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main() -> None:
    data, runs = batches(NAME, STEPS), {}
    runs["fp32"] = train(load(NAME), torch.amp.GradScaler(DEVICE, enabled=False), data)
    model = load(NAME)
    scaler = scalekeeper.GradScaler(DEVICE, model=model, rescue=True)
    runs["fp16, scalekeeper with rescue=True"] = train(model, scaler, data)
    runs["fp16, torch.amp.GradScaler"] = train(load(NAME), torch.amp.GradScaler(DEVICE), data)
    for label, losses in runs.items():
        print(f"{label}: the last 20 losses average {sum(losses[-20:]) / 20:.4f}")
    print("In fp32:", *scaler.fp32_modules)
    if len(sys.argv) > 1:
        plot(runs, sys.argv[1])


if __name__ == "__main__":
    main()
