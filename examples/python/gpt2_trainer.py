"""A small GPT-2, trained on the bytes of a text by the Hugging Face Trainer, with each scaler.

usage: gpt2_trainer.py [TEXT_FILE [STEPS]]
"""

import sys
import tempfile
from pathlib import Path

import scalekeeper
import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEFAULT_TEXT = Path(__file__).parents[1] / "language_model" / "default.txt"
LENGTH = 32


def train(attached: bool, text: bytes, steps: int) -> tuple[int, float]:
    """Returns the skipped steps, and the mean loss of the last tenth of the run."""
    transformers.set_seed(0)
    width = 256 if DEVICE == "cuda" else 32  # fp16 products are slow on a CPU.
    config = transformers.GPT2Config(
        vocab_size=256,
        n_positions=LENGTH,
        n_embd=width,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    pieces = torch.tensor(list(text)).unfold(0, LENGTH, 7)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=8,
            learning_rate=3e-3,
            fp16=DEVICE == "cuda",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(
            transformers.GPT2LMHeadModel(config),
            arguments,
            train_dataset=[{"input_ids": piece, "labels": piece} for piece in pieces],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        if DEVICE == "cpu":  # The Trainer turns fp16 on only for a GPU.
            trainer.accelerator.native_amp = True
            trainer.accelerator.state._mixed_precision = "fp16"
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        if attached:
            scalekeeper.attach(trainer)
        trainer.train()
    logs = [log for log in trainer.state.log_history if "grad_norm" in log]
    skipped = sum(not log["grad_norm"] < float("inf") for log in logs)
    last = [log["loss"] for log in logs[-max(steps // 10, 1) :]]
    return skipped, sum(last) / len(last)


def main(path: str | Path = DEFAULT_TEXT, steps: str = "600") -> None:
    text = Path(path).read_bytes()[:1_000_000]
    for name in ("torch", "scalekeeper"):
        skipped, loss = train(name == "scalekeeper", text, int(steps))
        print(f"{name}: {skipped} skipped steps, final loss {loss:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
