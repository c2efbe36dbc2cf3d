"""What the user is told: log messages, a step's result and the failure."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch.distributed as dist

from . import _native
from ._record import Line, Record, RecordPath

if TYPE_CHECKING:
    from .origin import Origin

logger = logging.getLogger("scalekeeper")
LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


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


class Reporter:
    """Logs reports and appends steps to the record. Neither can stop a step."""

    def __init__(self, record: RecordPath, scaled: bool) -> None:
        # Ranks that merge their findings have the same reports, so one speaks for them all.
        self.is_logging_rank = global_rank() == 0
        # Ranks that might be replicas and might not each speak, under their own rank.
        self.names_rank = False
        self.record = None if record is None else Record(record, scaled, self._rank_of_record)

    def tell(
        self,
        reports: list[_native.Report],
        steps: list[_native.StepSummary],
        message_of: Callable[[_native.Report], str],
    ) -> None:
        if not self.is_logging_rank:
            return
        for step in steps:
            if self.record is not None and step.state != "failed":
                self.record.add_step(step)
        for report in reports:
            if logger.isEnabledFor(level := LEVELS[report.severity]):
                self.say(level, message_of(report))

    def say(self, level: int, message: str) -> None:
        if self.is_logging_rank:
            logger.log(level, "%s%s", f"rank {global_rank()}: " if self.names_rank else "", message)

    def write(self, line: Line) -> None:
        if self.record is not None:
            self.record.write(line)

    def stop_waiting(self) -> None:
        """No optimizer will now run for a step that has ended."""
        if self.record is not None:
            self.record.stop_waiting()

    def _rank_of_record(self) -> int | None:
        return (global_rank() if self.names_rank else 0) if self.is_logging_rank else None
