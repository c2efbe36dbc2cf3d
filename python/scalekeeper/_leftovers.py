"""Gradients that outlive a call, and how each is kept at the scale that it will be unscaled by.

A gradient can meet three things between its backward pass and its optimizer's step.

- The scale moves, as another optimizer's step ends. It is then multiplied along, at once if its
  optimizer is known, and otherwise before the next backward pass or its optimizer's first check.
- It was unscaled, and a new backward pass is about to add to it. It is then scaled again first.
- It is replaced by a new one. Its optimizer's old decision is then forgotten.
"""

import functools
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ._devices import capturing, never_compiled
from ._engine import Engine
from ._gradients import Gradients
from ._native import MOST_OPTIMIZERS, Mark, Stage
from ._optimizer import Stamp, TrackedOptimizer
from ._reporting import logger
from .masters import forget_original, is_served, use_again, widen

# For this many updates, each loss's graph is searched for parameters that no optimizer has claimed.
SEARCHED_UPDATES = 16
UPDATE, BACKWARD = Mark.update(), Mark.backward()


@dataclass
class History:
    """What has happened since an optimizer's latest check."""

    backward_passes: int = 0  # The totals at that check.
    made_by_hand: int = 0
    steps: int = 0
    checks: int = 0  # Its own, in all.
    followed_backward: bool = False  # A backward pass came before that check.
    # Every backward pass has found its last gradients still there. None until one has looked.
    uncleared: bool | None = None
    hooks: list[Any] = field(default_factory=list)
    claimed: list[torch.Tensor] = field(default_factory=list)


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


def _with_gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameter for parameter in parameters if parameter.grad is not None]


def _parameters_under(root: Any) -> list[torch.Tensor]:
    nodes, seen = [root], {root}
    for node in nodes:
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    leaves = (node.variable for node in nodes if node.name().endswith("AccumulateGrad"))
    return [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]


class Leftovers:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._histories = weakref.WeakKeyDictionary[TrackedOptimizer, History]()
        self._lists = {"held": Gradients(), "other": Gradients()}
        self._backward_passes = self._made_by_hand = self._updates = self.steps = 0
        self._unclaimed: Any = WeakIdKeyDictionary()
        # Gradients that are still at the scale from before an update.
        self._held: list[Stamp] = []
        self._held_unclaimed: list[Stamp] = []
        # Replays of a CUDA graph run no Python. They set this, and each check clears its entry.
        self._replayed: torch.Tensor | None = None
        self._lock = threading.RLock()  # Autograd has a thread for each device.
        self._warned = False

    @property
    def captured(self) -> bool:
        return self._replayed is not None

    def _rescale(self, gradients: list[Any], mark: Mark, whole: bool = False) -> None:
        if gradients:
            collected = self._lists["held" if mark is UPDATE else "other"]
            try:
                collected.collect_tensors(gradients)
                self._engine.rescale(collected.native, mark, whole)
            finally:
                collected.release()

    def _widened(self, parameters: Iterable[Any]) -> list[torch.Tensor]:
        """Their gradients. With master weights these may be fp32, and then lose nothing."""
        for parameter in parameters:
            if is_served(parameter) and not self.captured:
                widen(parameter)
        return [parameter.grad for parameter in parameters]

    # When the scale moves.

    def hold(self) -> None:
        """Call this before anything that may move the scale, and `catch_up` after it."""
        self.catch_up()
        self._updates += 1
        if self._unclaimed:
            self._held_unclaimed = list(map(Stamp, _with_gradients(self._unclaimed)))
        ready = [each for each in self._histories if self._stage(each) is Stage.ready]
        held = [p for tracked in ready for p in _with_gradients(tracked.leaves)]
        if held and any(tracked.shares_parameters for tracked in ready):
            used = {id(p) for each in self._histories if each not in ready for p in each.leaves}
            held = [parameter for parameter in held if id(parameter) not in used]
        if held and self._engine.scaled:
            self._engine.note(UPDATE)
            self._held = list(map(Stamp, held))

    def catch_up(self) -> None:
        """Doing this twice is harmless, so it also mends what an interrupt has left undone."""
        if self._held:
            unchanged = [stamp.parameter for stamp in self._held if not stamp.changed]
            gradients = self._widened(unchanged)
            self._held = list(map(Stamp, unchanged))
            self._rescale(gradients, UPDATE, whole=True)
            self._held = []

    # When a backward pass comes.

    def expect_backward(self, scaled: torch.Tensor) -> None:
        if (node := scaled.grad_fn) is None:
            self._made_by_hand += 1
            self._engine.note(BACKWARD)
            return
        if scaled.is_cuda and capturing():
            if self._replayed is None:
                self._replayed = torch.empty(
                    MOST_OPTIMIZERS, dtype=torch.bool, device=scaled.device
                )
            self._replayed.fill_(True)
        elif self._updates < SEARCHED_UPDATES and self._engine.scaled:
            claimed = {id(p) for tracked in self._histories for p in tracked.leaves}
            self._unclaimed.update(
                (p, None) for p in _parameters_under(node) if id(p) not in claimed
            )
        node.register_prehook(self._before_backward)

    @never_compiled
    def _before_backward(self, _: Any) -> None:
        self.catch_up()
        stamps, self._held_unclaimed = self._held_unclaimed, []
        unchanged = [stamp.parameter for stamp in stamps if not stamp.changed]
        self._rescale(self._widened([p for p in unchanged if p in self._unclaimed]), BACKWARD)
        self._engine.note(BACKWARD)
        self._backward_passes += 1
        for tracked, history in list(self._histories.items()):
            stage = self._stage(tracked)
            if stage is Stage.ready and not history.uncleared:
                continue
            left, stamp = _with_gradients(tracked.leaves), tracked.stamp
            if stage is Stage.stepped and stamp and stamp.parameter.grad is not None:
                left = [] if stamp.changed else left  # zero_grad(set_to_none=False)
            if left and capturing():
                left = []  # What a replay will find is not known.
            self._look_for_uncleared(tracked, history, left)
            if stage is not Stage.ready:
                self._guard(tracked, history, left)

    def _look_for_uncleared(self, tracked: TrackedOptimizer, history: History, left: Any) -> None:
        """This waits for the values, so it looks only after a skip and in the first steps."""
        decision = self._engine.decision(tracked.number)
        skipped = decision is not None and not decision.apply
        if history.uncleared is False or not left or not (skipped or history.checks <= 2):
            history.uncleared = False
            return
        census = self._lists["other"].census_of([parameter.grad for parameter in left])
        history.uncleared = census.offenders > 0 if skipped else census.max_abs > 0

    def _guard(self, tracked: TrackedOptimizer, history: History, left: list[Any]) -> None:
        """Sees to it that the pass does not add scaled values to the unscaled ones in `left`."""
        _remove(history.hooks)
        pending = self._stage(tracked) is Stage.checked
        may_be_anothers = self._engine.checked(tracked.number) and len(self._histories) > 1
        if left and pending and tracked.hides_accumulation and may_be_anothers:
            raise RuntimeError(
                "a backward pass began between unscale_() and step(), and under FSDP there is no "
                "telling whether it adds to those gradients; call step() before it"
            )
        has_halves = tracked.masters is not None and (
            not pending or any(parameter.grad.dtype is torch.float16 for parameter in left)
        )
        if not left or tracked.hides_accumulation or has_halves:
            self._scale_again(tracked, left)
            return
        # The pass may be another model's, so nothing is touched until it arrives.
        gradients = [weakref.ref(parameter.grad) for parameter in left]
        hook = functools.partial(self._on_arrival, weakref.ref(tracked), gradients)
        history.hooks += (p.register_hook(hook) for p in tracked.leaves if p.requires_grad)

    @never_compiled
    def _on_arrival(self, reference: Any, gradients: list[Any], _: Any) -> None:
        with self._lock:
            if (tracked := reference()) is not None and self._stage(tracked) is not Stage.ready:
                alive = [gradient for each in gradients if (gradient := each()) is not None]
                self._scale_again(tracked, [], alive)

    def _scale_again(self, tracked: TrackedOptimizer, left: list[Any], written: Any = ()) -> None:
        """Brings gradients back to the present scale, and forgets their decision."""
        # Where another optimizer has had the gradient since, that one does this.
        theirs = {id(p.grad) for other in self._sharers(tracked) for p in other.leaves}
        left = [parameter for parameter in left if id(parameter.grad) not in theirs]
        written = [gradient for gradient in written if id(gradient) not in theirs]
        gradients = written + [parameter.grad for parameter in left]
        for gradient in gradients if tracked.masters is not None else ():
            forget_original(gradient)
        if self._stage(tracked) is Stage.interrupted:
            # Some of them may have been applied, and some unscaled. That batch is given up.
            for gradient in gradients:
                gradient.detach().zero_()
        else:
            self._undo_unscaling(tracked, left, written)
        self._reopen(tracked)

    def _undo_unscaling(self, tracked: TrackedOptimizer, left: Any, written: Any = ()) -> None:
        # Masters receive the results for fp16 gradients, and a fused optimizer writes its own.
        number, engine = tracked.number, self._engine
        if not engine.scaled:
            return
        halves = [p for p in left if is_served(p) and p.grad.dtype is torch.float16]
        apart = set(map(id, halves))
        in_place = [*written, *(p.grad for p in left if id(p) not in apart)]
        unwritten = self._stage(tracked) is Stage.checked and engine.verdict(number).folded
        self._rescale(self._widened(halves), Mark.found(number))
        self._rescale(in_place, Mark.found(number) if unwritten else Mark.left(number))

    def _sharers(self, tracked: TrackedOptimizer) -> list[TrackedOptimizer]:
        """The other optimizers that may have unscaled one of this one's gradients."""
        others = self._histories if tracked.shares_parameters else ()
        return [
            each for each in others if each is not tracked and self._stage(each) is not Stage.ready
        ]

    # When an optimizer is checked.

    def claim(self, tracked: TrackedOptimizer) -> None:
        """Takes up an optimizer that is new, or has new parameters."""
        if (history := self._histories.get(tracked)) is None:
            history = self._histories[tracked] = History()
            weakref.finalize(tracked, _remove, history.hooks)
        if history.claimed is tracked.leaves:
            return
        mine, known = set(map(id, tracked.leaves)), set(map(id, history.claimed))
        for other in self._histories:
            if other is not tracked and (common := mine.intersection(map(id, other.leaves))):
                other.shares_parameters = tracked.shares_parameters = True
                known |= common
        new = [parameter for parameter in tracked.leaves if id(parameter) not in known]
        for parameter in new if self._unclaimed else ():
            self._unclaimed.pop(parameter, None)
        history.claimed = tracked.leaves
        if self._updates > 0 and self._engine.scaled:
            self._rescale(self._widened(_with_gradients(new)), BACKWARD)

    def stage(self, tracked: TrackedOptimizer) -> Stage:
        """The optimizer's stage, which is `ready` again if it has new gradients."""
        self.catch_up()
        if (stage := self._stage(tracked)) is Stage.ready:
            return stage
        # Gradients that have never come with a word from us may be new whenever a step has ended.
        unannounced = self.captured or not self._histories[tracked].followed_backward
        step_has_ended = stage is Stage.stepped and not self._engine.checked(tracked.number)
        if (step_has_ended and unannounced) or self._has_new_gradients(tracked):
            self.start_afresh(tracked)
            return Stage.ready
        return stage

    def start_afresh(self, tracked: TrackedOptimizer) -> None:
        """For gradients that came from no backward pass of which we heard."""
        self._held_unclaimed = []
        self._engine.note(BACKWARD)
        for each in (tracked, *self._sharers(tracked)):
            if each is tracked or self._stage(each) is Stage.stepped:
                self._reopen(each)

    def _has_new_gradients(self, tracked: TrackedOptimizer) -> bool:
        """A backward pass tells us so itself. This is for replays, and gradients set by hand."""
        history, stamp = self._histories[tracked], tracked.stamp
        announced = history.made_by_hand != self._made_by_hand
        unseen = history.backward_passes == self._backward_passes
        pending = self._stage(tracked) is Stage.checked
        if pending and self._engine.checked(tracked.number):
            # The user may be clipping them, or doing anything else to them.
            return announced and (stamp is None or stamp.changed)
        if (
            stamp is None
            or (stamp.replaced if pending else stamp.changed)
            or (announced and unseen)
        ):
            return True
        replayed = self._replayed
        return replayed is not None and not capturing() and bool(replayed[tracked.number])

    def was_kept_for_later(self, tracked: TrackedOptimizer) -> bool:
        """Whether gradients that were unscaled before an update still await their step."""
        stamp = tracked.stamp
        return self._histories[tracked].steps != self.steps or not (stamp is None or stamp.changed)

    def begin_check(self, tracked: TrackedOptimizer) -> bool:
        """Returns whether a skipped step's gradients were never cleared."""
        remaining = (
            {id(p): p for p in _with_gradients(tracked.leaves)} if tracked.shares_parameters else {}
        )
        for other in self._sharers(tracked):
            if self._has_new_gradients(other):
                self._reopen(other)
            else:
                common: Any = [remaining.pop(id(p)) for p in other.leaves if id(p) in remaining]
                self._undo_unscaling(other, common)
                for parameter in common:
                    use_again(parameter.grad)
        history = self._histories[tracked]
        uncleared, history.uncleared = bool(history.uncleared), None
        history.followed_backward = self._backward_passes > 0
        history.backward_passes, history.made_by_hand = self._backward_passes, self._made_by_hand
        history.steps, history.checks = self.steps, history.checks + 1
        if self._replayed is not None:
            self._replayed[tracked.number].fill_(False)
        if uncleared and (decision := self._engine.decision(tracked.number)) and decision.apply:
            if not self._warned:
                self._warned = True
                logger.warning("gradients are adding up from step to step; is zero_grad() missing?")
            return False
        return uncleared

    def end_check(self, tracked: TrackedOptimizer) -> None:
        """What it did to a shared gradient is no sign that another optimizer has new ones."""
        for other in self._sharers(tracked):
            other.take_stamp()

    def _stage(self, tracked: TrackedOptimizer) -> Stage:
        return self._engine.stage(tracked.number)

    def _reopen(self, tracked: TrackedOptimizer) -> None:
        _remove(self._histories[tracked].hooks)
        if tracked.masters is not None:
            tracked.masters.return_gradients()
        self._engine.reopen(tracked.number)
