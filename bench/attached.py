"""The cost of the scaler and clipping in each framework, with `attach` and without it.

usage: attached.py [cpu|cuda] [PATTERN]

It times the calls that the framework makes between the backward pass and the end of the step, in
fp16 with fused AdamW on GPT-2's shapes, as scaler_step.py does for a plain loop. Lightning alone
refuses to clip for a fused optimizer, so its row is beside the plain loop with PyTorch's scaler.
"""

import logging
import re
import sys
import tempfile
from typing import Any

import accelerate
import lightning.pytorch as lightning
import scalekeeper
import torch
import transformers
from scaler_step import Case, Race, Step


class AccelerateRace(Race):
    def ours(self) -> Step:
        return self.step(attached=True)

    def pytorch(self) -> Step:
        return self.step(attached=False)

    def in_fp16(self, accelerator: Any) -> Any:
        if self.device == "cpu":  # accelerate turns fp16 on only for a GPU.
            accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
            accelerator.scaler = torch.amp.GradScaler("cpu")
        return accelerator

    def step(self, attached: bool) -> Step:
        accelerator = accelerate.Accelerator(cpu=self.device == "cpu", mixed_precision="fp16")
        self.in_fp16(accelerator)
        if attached:
            scalekeeper.attach(accelerator)
        optimizer = accelerator.prepare(self.optimizer(self.parameters))

        def step() -> None:
            accelerator.scaler.scale(self.loss)
            accelerator.clip_grad_norm_(self.model.parameters(), self.max_norm)
            optimizer.step()

        return step


class TrainerRace(AccelerateRace):
    def step(self, attached: bool) -> Step:
        on_cpu = self.device == "cpu"
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder, max_grad_norm=self.max_norm, use_cpu=on_cpu, fp16=not on_cpu
            )
            trainer = transformers.Trainer(self.model, arguments)
        accelerator = self.in_fp16(trainer.accelerator)
        if attached:
            scalekeeper.attach(trainer)
        optimizer = accelerator.prepare(self.optimizer(self.parameters))

        def step() -> None:
            accelerator.scaler.scale(self.loss)
            trainer._get_grad_norm(self.model, trainer._clip_grad_norm(self.model))
            optimizer.step()

        return step


class LightningRace(Race):
    def ours(self) -> Step:
        module: Any = lightning.LightningModule()
        module.model, optimizer = self.model, self.optimizer(self.parameters)
        module.configure_optimizers = lambda: optimizer
        precision: Any = lightning.plugins.MixedPrecision("16-mixed", self.device)
        module.trainer = trainer = lightning.Trainer(
            accelerator=self.device,
            devices=1,
            plugins=precision,
            gradient_clip_val=self.max_norm,
            logger=False,
        )
        scalekeeper.attach(trainer)
        trainer.strategy.connect(module)
        trainer.strategy.setup_optimizers(trainer)
        return lambda: trainer.strategy.optimizer_step(
            optimizer, lambda: precision.scaler.scale(self.loss)
        )


RACES = {"accelerate": AccelerateRace, "Trainer": TrainerRace, "Lightning": LightningRace}


def main(device: str = "cpu", pattern: str = "") -> None:
    logging.disable(logging.WARNING)
    print("| Framework | Clipping | scalekeeper, ms | Stock, ms | Speed-up | In the mean |")
    for name, race in RACES.items():
        for clipping in ("active", "idle"):
            if re.search(pattern, label := f"{name} | {clipping}"):
                accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
                cells = race(Case("gpt2", clipping, "fused"), device).cells()
                print(f"| {label} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
