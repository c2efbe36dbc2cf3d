"""Looks for the origin of each incurable skip, and has it repaired if that is wanted."""

import dataclasses
from dataclasses import dataclass, field
from typing import Protocol

from torch import nn

from .. import _native
from ._calls import ModelCall
from ._fp32 import move_to_fp32
from ._origin import Origin
from ._peers import Peers, first_of
from ._replay import Outcome, Replay
from ._rescue import RegionSearch, is_curable, merged
from ._schedule import Schedule


class Run(Protocol):
    """What a search needs of its scaler."""

    @property
    def patience(self) -> int: ...

    def peers(self) -> Peers: ...

    def repair(self) -> bool:
        """Tells the machine of a repair, which it may refuse."""

    def tell(self, message: str | None, line: dict[str, object] | None) -> None:
        """Logs a warning, and appends a line to the record."""


@dataclass
class Step:
    """What was kept of a step, until the host hears how it ended."""

    calls: list[ModelCall] = field(default_factory=list)
    traced: bool = False
    origin: Origin | None = None


def _line_of(origin: Origin, step: int) -> dict[str, object]:
    keys = ("module", "operation", "source", "phase", "kind", "magnitude", "rank")
    fields = {key: getattr(origin, key) for key in keys}
    return {"origin": fields | {"message": str(origin)}, "at_step": step}


class Search:
    """Its course depends only on what all ranks know, so they meet in every collective."""

    def __init__(self, model: nn.Module, run: Run, replays: bool, rescues: bool) -> None:
        self.fp32_modules: list[str] = []
        self._model, self._run = model, run
        self._replays, self._rescues = replays, rescues
        self._announcements: list[str] = []  # Of rescues, until a step shows that they hold.
        self.reset()

    def reset(self) -> None:
        self.origin: Origin | None = None  # Of the present run of skips.
        self._recorded: Origin | None = None
        self._schedule = Schedule()
        self._began = 0  # The step whose skip started this search.
        self._steps_left = 0  # To be traced.

    @property
    def wants_trace(self) -> bool:
        return self._steps_left > 0

    def hear_of_sound_step(self, number: int, step: Step, applied: bool) -> None:
        """It was applied, or was a routine overflow."""
        if applied:
            self._schedule.streak, self.origin = 0, None
            while self._announcements:
                self._run.tell(self._announcements.pop(0), None)
        self._count(number, step)

    def hear_of_incurable_skip(self, number: int, step: Step) -> None:
        schedule = self._schedule
        schedule.streak += 1
        strikes_left = self._run.patience - schedule.streak
        searching = self.wants_trace
        due = searching or schedule.wants_search(number, strikes_left, self._rescues)
        if not (due or self._has_other_cause(step)):
            return
        replays = self._replays and (step.traced or not searching)
        origin, replay, outcomes = self._examine(step, replays)
        if origin is not None and replay is not None and self._rescues and is_curable(origin):
            if self._rescue(number, origin, replay, outcomes):
                return
            origin = dataclasses.replace(origin, rescue="tried")
        if origin is not None:
            self._finish(number, origin)
        elif searching:
            self._count(number, step)
        else:
            self._began, self._steps_left = number, schedule.window
        if schedule.is_near_failure(strikes_left) and not self.wants_trace:
            self._began, self._steps_left = number, 1

    def hear_of_failure(self, number: int, step: Step) -> None:
        origin, _, _ = self._examine(step, self._replays and self.origin is None)
        if origin is not None and _key_of(origin) != _key_of(self.origin):
            self.origin = self._with_offer(origin)
        self._steps_left = 0
        if self.origin is not None and _key_of(self.origin) != _key_of(self._recorded):
            self._recorded = self.origin
            self._run.tell(None, _line_of(self.origin, number))

    def _has_other_cause(self, step: Step) -> bool:
        """Known bad data must not delay a rescue, and it takes no replay to recognize."""
        latest = self._schedule.latest
        if not (self._rescues and latest is not None and latest.kind == "input"):
            return False
        return not any(self._run.peers().gather(any(call.has_bad_data() for call in step.calls)))

    def _examine(
        self, step: Step, replays: bool
    ) -> tuple[Origin | None, Replay | None, list[Outcome]]:
        """A live trace saw the loss too, so its word stands. A replay is what a rescue needs."""
        peers = self._run.peers()
        origin = peers.agree_on(step.origin) if step.traced else None
        if not replays or (origin is not None and not (self._rescues and is_curable(origin))):
            return origin, None, []
        replay = Replay(self._model, step.calls, peers)
        outcomes = replay.run()
        replayed = first_of(each.taint.origin for each in outcomes if each.taint is not None)
        return origin or replayed, replay if replayed else None, outcomes

    def _rescue(self, number: int, origin: Origin, replay: Replay, outcomes: list[Outcome]) -> bool:
        regions = RegionSearch(self._model, self.fp32_modules, replay.run).run(outcomes)
        if regions is None or not self._run.repair():
            return False
        self.keep(regions)
        self.origin, self._steps_left = None, 0
        self._schedule.resume()
        self._run.tell(None, _line_of(origin, number))
        self._run.tell(None, {"rescue": regions, "at_step": number})
        self._announcements.append(_native.rescue_message(number, origin.native(), regions))
        return True

    def keep(self, regions: list[str]) -> None:
        move_to_fp32(self._model, regions)
        self.fp32_modules = merged(self.fp32_modules, regions)

    def _with_offer(self, origin: Origin) -> Origin:
        offered = is_curable(origin) and not self._rescues
        return dataclasses.replace(origin, rescue="possible") if offered else origin

    def _count(self, number: int, step: Step) -> None:
        """A step went by that showed no origin."""
        if not (step.traced and self.wants_trace):
            return
        self._steps_left -= 1
        explained = self._schedule.last_found >= self._began
        if not self.wants_trace and not explained and self._schedule.finish(number, None):
            self._run.tell(_native.search_message(self._began, None, self._replays), None)

    def _finish(self, number: int, origin: Origin) -> None:
        self.origin, self._steps_left = self._with_offer(origin), 0
        if self._schedule.finish(number, _key_of(origin)):
            self._recorded = origin
            message = _native.search_message(number, self.origin.native(), self._replays)
            self._run.tell(message, _line_of(self.origin, number))


def _key_of(origin: Origin | None) -> Origin | None:
    """The same for the same fault on another batch."""
    return origin and dataclasses.replace(origin, magnitude=None, rank=None)
