"""A GRU that learns to reverse pieces of a text, with a summed loss and accumulation.

Its gradients overflow fp16 at a scale of 1, which is the lowest that DeepSpeed allows.

usage: torchrun --nproc-per-node 3 seq2seq_deepspeed.py [STEPS]
"""

import sys
from pathlib import Path
from typing import Any

import deepspeed
import scalekeeper.deepspeed
import torch
import torch.distributed as dist

TEXT = Path(__file__).parents[1] / "language_model" / "default.txt"
LENGTH = 6
BATCH = 16
ACCUMULATION = 4
# Stands for a far larger batch than a CPU could sum over here.
TOKEN_WEIGHT = 32768
CONFIG = {
    "train_micro_batch_size_per_gpu": BATCH,
    "gradient_accumulation_steps": ACCUMULATION,
    "fp16": {"enabled": True, "initial_scale_power": 6},
    "zero_optimization": {
        "stage": 2,
        "reduce_bucket_size": 100_000,
        "allgather_bucket_size": 100_000,
    },
}


class Reverser(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(128, 16)
        self.encoder = torch.nn.GRU(16, 24, batch_first=True)
        self.decoder = torch.nn.GRU(16, 24, batch_first=True)
        self.head = torch.nn.Linear(24, 128)

    def forward(self, source: torch.Tensor) -> torch.Tensor:
        target = source.flip(1)
        _, summary = self.encoder(self.embed(source))
        outputs, _ = self.decoder(self.embed(torch.nn.functional.pad(target, (1, -1))), summary)
        logits = self.head(outputs).float().transpose(1, 2)
        return TOKEN_WEIGHT * torch.nn.functional.cross_entropy(logits, target, reduction="sum")


def train(attach: bool, steps: int) -> str:
    torch.manual_seed(0)
    model = Reverser()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    engine: Any = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]
    if attach:
        scalekeeper.deepspeed.attach(engine)
    pieces = torch.tensor(list(TEXT.read_bytes())).unfold(0, LENGTH, 1).to(engine.device)
    torch.manual_seed(dist.get_rank())
    losses = []
    for micro_step in range(steps * ACCUMULATION):
        loss = engine(pieces[torch.randint(len(pieces), (BATCH,))])
        losses.append(loss.item() / (TOKEN_WEIGHT * BATCH * LENGTH))
        engine.backward(loss)
        try:
            engine.step()
        except Exception as error:  # DeepSpeed raises a plain one.
            step = micro_step // ACCUMULATION + 1
            return f"stopped at step {step}, {engine.skipped_steps} skipped: {error}"
    return (
        f"loss {losses[0]:.2f} to {sum(losses[-8:]) / 8:.2f} a token, {engine.skipped_steps} "
        f"skipped steps, final scale {engine.optimizer.loss_scale:g}"
    )


def main(steps: str = "100") -> None:
    for name, attach in (("stock DeepSpeed", False), ("with scalekeeper", True)):
        outcome = train(attach, int(steps))
        if dist.get_rank() == 0:
            print(f"{name}: {outcome}")


if __name__ == "__main__":
    main(*sys.argv[1:])
