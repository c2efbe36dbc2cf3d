"""The record: a JSON Lines file with a line for each optimizer's step."""

import json
import logging
import math
import os
from collections.abc import Callable
from pathlib import Path

from . import _native

RecordPath = str | os.PathLike[str] | None
Line = dict[str, object]


def _for_json(number: float | None) -> float | str | None:
    return number if number is None or math.isfinite(number) else str(number)


class Record:
    """A step counts as applied once its optimizer has run, which may be after the update."""

    def __init__(
        self, path: str | os.PathLike[str], scaled: bool, rank: Callable[[], int | None]
    ) -> None:
        """`rank` tells whose file to write, or None if another rank writes for this one."""
        self.unstepped: set[int] = set()  # Optimizers that have not run since their latest check.
        self._path = Path(path).absolute()
        self._scaled, self._rank = scaled, rank
        self._doubted: set[tuple[int, int]] = set()  # Those of the latest update, with its step.
        self._waiting: dict[int, Line] = {}  # By optimizer.
        self._has_failed = False

    def add_step(self, step: _native.StepSummary) -> None:
        decision = step.decision
        warnings = [name for n, name in enumerate(_native.WARNINGS) if step.warnings >> n & 1]
        line: Line = {
            "step": step.step,
            **({"optimizer": step.optimizer} if step.several_optimizers else {}),
            "skipped": not decision.apply,
            "loss": _for_json(step.loss),
            "grad_norm": _for_json(decision.grad_norm),
            "loss_scale": step.scale if self._scaled else None,
            "state": step.state,
            "reason": None if decision.apply else decision.reason,
            **({"warnings": warnings} if warnings else {}),
        }
        if decision.apply and (step.step, step.optimizer) in self._doubted:
            self._doubted.remove((step.step, step.optimizer))
            self._waiting[step.optimizer] = line
        else:
            self.write(line)

    def note_check(self, optimizer: int) -> None:
        self._give_up(optimizer)
        self.unstepped.add(optimizer)

    def note_step(self, optimizer: int) -> None:
        self.unstepped.discard(optimizer)
        if (line := self._waiting.pop(optimizer, None)) is not None:
            self.write(line)

    def note_update(self, step: int) -> None:
        """Call it before that step is added, if some optimizers are `unstepped`."""
        self._doubted = {(step, optimizer) for optimizer in self.unstepped}
        self.unstepped.clear()

    def stop_waiting(self) -> None:
        for optimizer in list(self._waiting):
            self._give_up(optimizer)

    def _give_up(self, optimizer: int) -> None:
        if (line := self._waiting.pop(optimizer, None)) is not None:
            self.write(line | {"skipped": True, "reason": "optimizer_did_not_step"})

    def write(self, line: Line) -> None:
        if (rank := self._rank()) is None:
            return
        path = self._path
        path = path.with_stem(f"{path.stem}.rank{rank}") if rank > 0 else path
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"scalekeeper": 1, **line}) + "\n")
        except OSError as error:
            if not self._has_failed:
                self._has_failed = True
                logging.getLogger("scalekeeper").warning(
                    "training goes on, but %r cannot be written: %s", str(path), error
                )
