"""The C++ scaler, with its reports sent to `logging` and its failure raised as ours."""

import json
import logging
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from . import _native

logger = logging.getLogger("scalekeeper")
LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


class TrainingFailed(RuntimeError):
    """No loss scale can help. Every later step raises it again, until `reset()`."""

    def __init__(self, message: str, cause: str, step: int) -> None:
        super().__init__(message, cause, step)
        self.cause = cause
        self.step = step

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class StepResult:
    """What became of an optimizer's step. `grad_norm` is unscaled, and from before clipping."""

    skipped: bool = False
    reason: str | None = None
    grad_norm: float = math.nan

    @staticmethod
    def of(decision: _native.Decision) -> "StepResult":
        reason = None if decision.apply else decision.reason
        return StepResult(not decision.apply, reason, decision.grad_norm)


def is_first_rank() -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


def _for_json(number: float | None) -> float | str | None:
    return number if number is None or math.isfinite(number) else str(number)


class Session:
    def __init__(self, config: _native.Config, record: str | os.PathLike[str] | None) -> None:
        self.config = config
        self.scaler = _native.Scaler(config)
        self.record = None if record is None else Path(record).absolute()
        self.speaks = is_first_rank()  # Ranks that agree have the same reports.
        self._last: _native.Decision | StepResult = StepResult()
        self._skipped = False  # In this step.
        self._loss: float | None = None
        if self.speaks:
            self._append("")  # A path that cannot be written is an error now, not later.
        self.log()

    @property
    def last_step(self) -> StepResult:
        return self._last if isinstance(self._last, StepResult) else StepResult.of(self._last)

    def remember(self, last: _native.Decision | StepResult) -> None:
        self._last = last

    def check(self, optimizer: int, evidence: _native.Evidence) -> _native.Decision:
        try:
            decision = self._last = self.scaler.check(optimizer, evidence)
        except _native.Failed as failure:
            raise self.failure(failure) from None
        self._skipped = self._skipped or not decision.apply
        if self.record is not None:
            self._loss = evidence.loss
        return decision

    def failure(self, failure: _native.Failed) -> TrainingFailed:
        message, cause, step, reason = failure.args
        self._last = StepResult(skipped=True, reason=reason)
        self._skipped = False
        self.log()
        self._write({"failed": f"training failed ({cause})", "at_step": step})
        return TrainingFailed(message, cause, step)

    def update(self) -> None:
        self.scaler.update()
        self.log()
        if self.record is not None:
            last = self.last_step
            self._write(
                {
                    "step": self.scaler.steps,
                    "skipped": self._skipped,
                    "loss": _for_json(self._loss),
                    "grad_norm": _for_json(last.grad_norm),
                    "loss_scale": None if self.unscaled else self.scaler.scale,
                    "state": self.scaler.state,
                    "reason": last.reason,
                }
            )
        self._skipped = False

    @property
    def unscaled(self) -> bool:
        return self.config.scaling is _native.Scaling.none

    def reconfigure(self, config: _native.Config) -> None:
        self.scaler.reconfigure(config)
        self.config = config
        self.log()

    def reset(self) -> None:
        self.scaler.reset()
        self._last = StepResult()
        self._skipped = False

    def log(self, reports: Iterable[_native.Report] | None = None) -> None:
        for report in self.scaler.take_reports() if reports is None else reports:
            level = LEVELS[report.severity]
            if self.speaks and logger.isEnabledFor(level):
                logger.log(level, "%s", report.message)

    def metrics(self) -> dict[str, float]:
        last = self.last_step
        values = {
            "steps": self.scaler.steps,
            "skips": self.scaler.skips,
            "skipped": last.skipped,
            "grad_norm": last.grad_norm,
            **dict(self.scaler.warnings()),
        }
        if not self.unscaled:
            values["scale"] = self.scaler.scale
        return {f"scalekeeper/{name}": float(value) for name, value in values.items()}

    def _write(self, fields: dict[str, object]) -> None:
        if self.speaks:
            self._append(json.dumps({"scalekeeper": 1, **fields}) + "\n")

    def _append(self, text: str) -> None:
        if self.record is not None:
            with self.record.open("a", encoding="utf-8") as file:
                file.write(text)
