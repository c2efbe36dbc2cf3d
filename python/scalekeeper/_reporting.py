"""What the user is told: log messages, the record, a step's result and the failure."""

import json
import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch.distributed as dist

from . import _native

if TYPE_CHECKING:
    from .origin import Origin

logger = logging.getLogger("scalekeeper")
LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
RecordPath = str | os.PathLike[str] | None


class TrainingFailed(RuntimeError):
    """No loss scale can help. Every later step raises it again, until `reset()`.

    Given `model=`, `origin` tells where the Inf or NaN arose, if that was found.
    """

    def __init__(self, message: str, cause: str, step: int, origin: "Origin | None" = None) -> None:
        super().__init__(message, cause, step, origin)
        self.origin = origin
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
    optimizer: int = 0  # Numbered in the order of their first steps, as in messages and the record.

    @staticmethod
    def of(decision: _native.Decision | None, optimizer: int) -> "StepResult":
        if decision is None:
            return StepResult(optimizer=optimizer)
        reason = None if decision.apply else decision.reason
        return StepResult(not decision.apply, reason, decision.grad_norm, optimizer)


def global_rank() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0


def _for_json(number: float | None) -> float | str | None:
    return number if number is None or math.isfinite(number) else str(number)


class Reporter:
    """Logs reports and appends steps to the record. Neither can stop a step."""

    def __init__(self, record: RecordPath, scaled: bool) -> None:
        # Ranks that merge their findings have the same reports, so one speaks for them all.
        self.is_logging_rank = global_rank() == 0
        # Ranks that might be replicas and might not each speak, under their own rank.
        self.names_rank = False
        self.record = None if record is None else Path(record).absolute()
        self._scaled = scaled
        self._record_failed = False

    def tell(
        self,
        reports: list[_native.Report],
        steps: list[_native.StepSummary],
        message_of: Callable[[_native.Report], str],
    ) -> None:
        if not self.is_logging_rank:
            return
        for step in steps if self.record is not None else ():
            if step.state != "failed":
                self.write(self._fields_of(step))
        for report in reports:
            if logger.isEnabledFor(level := LEVELS[report.severity]):
                self.say(level, message_of(report))

    def say(self, level: int, message: str) -> None:
        if self.is_logging_rank:
            logger.log(level, "%s%s", f"rank {global_rank()}: " if self.names_rank else "", message)

    def _fields_of(self, step: _native.StepSummary) -> dict[str, object]:
        result = StepResult.of(step.decision, step.optimizer)
        warnings = [name for n, name in enumerate(_native.WARNINGS) if step.warnings >> n & 1]
        return {
            "step": step.step,
            **({"optimizer": step.optimizer} if step.several_optimizers else {}),
            "skipped": result.skipped,
            "loss": _for_json(step.loss),
            "grad_norm": _for_json(result.grad_norm),
            "loss_scale": step.scale if self._scaled else None,
            "state": step.state,
            "reason": result.reason,
            **({"warnings": warnings} if warnings else {}),
        }

    def write(self, fields: dict[str, object]) -> None:
        if (path := self.record) is None or not self.is_logging_rank:
            return
        if self.names_rank and (rank := global_rank()) > 0:
            path = path.with_stem(f"{path.stem}.rank{rank}")
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"scalekeeper": 1, **fields}) + "\n")
        except OSError as error:
            if not self._record_failed:
                self._record_failed = True
                logger.warning("training goes on, but %r cannot be written: %s", str(path), error)
