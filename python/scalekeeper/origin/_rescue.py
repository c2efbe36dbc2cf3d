"""Finds the smallest set of modules whose move to fp32 makes a bad step finite."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn

from ._fp32 import move_to_fp32
from ._modules import is_within, named_modules, parent_of, unwrapped
from ._origin import Origin
from ._replay import Outcome

# Replays for one repair. Each takes one more module, so this bounds a region's size.
MAX_REPLAYS = 512


def is_curable(origin: Origin) -> bool:
    """Whether it is an overflow that fp32 holds, in a module that could be replayed and moved."""
    overflow = origin.kind == "overflow" and origin.phase == "forward" and origin.dtype == "fp16"
    reached = origin.in_model and origin.replayable
    return overflow and reached and (origin.magnitude or 0) <= torch.finfo().max


def merged(regions: list[str], more: list[str]) -> list[str]:
    """In order, and without those that lie inside another."""
    names = list(dict.fromkeys((*regions, *more)))
    return [n for n in names if not any(n != other and is_within(n, other) for other in names)]


@contextlib.contextmanager
def _moved(model: nn.Module, regions: list[str]) -> Iterator[None]:
    undo = move_to_fp32(model, regions)
    try:
        yield
    finally:
        undo()


class RegionSearch:
    """Moves what overflows and replays, until the step is finite. It leaves the model as it was.

    A module in fp32 returns fp32, and whatever narrows that again overflows in the next replay. So
    the region grows downstream until the values fit. `replay` gives every rank's outcome, which
    makes all ranks choose alike.
    """

    def __init__(
        self, model: nn.Module, kept: list[str], replay: Callable[[], list[Outcome]]
    ) -> None:
        self._model, self._kept, self._replay = model, kept, replay
        self._modules = dict(named_modules(model))
        self._tried: set[str] = set()  # Feeders.

    def run(self, outcomes: list[Outcome]) -> list[str] | None:
        """From the outcomes with nothing more moved. None if fp32 does not cure the step."""
        regions: list[str] = []
        guesses: list[str] = []
        for _ in range(MAX_REPLAYS):
            if _is_cured(outcomes):
                return self._pruned(regions, guesses) or None
            if (more := self._next(outcomes, regions, guesses)) is None:
                return None
            regions = merged(regions, more)
            outcomes = self._try(regions)
        return None

    def _try(self, regions: list[str]) -> list[Outcome]:
        with _moved(self._model, regions):
            return self._replay()

    def _next(
        self, outcomes: list[Outcome], regions: list[str], guesses: list[str]
    ) -> list[str] | None:
        if not all(each.completed for each in outcomes):
            # Some operation refused an fp32 operand beside an fp16 one.
            return [parent_of(regions[-1])] if regions and regions[-1] else None
        moved, more = [*self._kept, *regions], []
        for taint in (each.taint for each in outcomes):
            if taint is None or taint.origin is None:
                continue
            if not is_curable(taint.origin):
                return None
            name = taint.origin.module
            if around := [region for region in moved if is_within(name, region)]:
                if not (outermost := min(around, key=len)):
                    return None
                more.append(parent_of(outermost))
            elif feeder := self._feeder(name, taint.feeders, moved):
                more.append(feeder)
                guesses.append(feeder)
            else:
                more.append(name)
        return more

    def _feeder(self, name: str, feeders: tuple[str, ...], moved: list[str]) -> str | None:
        """The module that made an operand, where that is the better one to move.

        A large module's own sum or product is in fp32 as soon as one operand is. Dropout overflows
        only on an input that is about to.
        """
        module = self._modules[name]
        large = not name or any(unwrapped(child)._modules for child in module.children())
        if not (large or isinstance(module, nn.modules.dropout._DropoutNd)):
            return None
        for feeder in reversed(feeders):
            fresh = feeder not in self._tried and not any(is_within(feeder, r) for r in moved)
            if fresh and not is_within(name, feeder):
                self._tried.add(feeder)
                return feeder
        return None

    def _pruned(self, regions: list[str], guesses: list[str]) -> list[str]:
        for guess in guesses:
            fewer = [each for each in regions if each != guess]
            if fewer and fewer != regions and _is_cured(self._try(fewer)):
                regions = fewer
        return regions


def _is_cured(outcomes: list[Outcome]) -> bool:
    return all(each.completed and each.taint is None for each in outcomes)
