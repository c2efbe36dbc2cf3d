"""Gradients that were checked, and are still there when something new happens to them.

A backward pass that is about to add to them finds them scaled again. When new ones take their
place, their optimizer's old decision is forgotten.
"""

import functools
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from ._devices import capturing, never_compiled
from ._engine import Engine
from ._gradients import Gradients
from ._held import SEARCHED_UPDATES, HeldGradients, with_gradients
from ._native import MOST_OPTIMIZERS, Mark, Stage
from ._optimizer import TrackedOptimizer
from ._reporting import logger
from .masters import forget_original, is_served, use_again

READY, CHECKED, INTERRUPTED, STEPPED = Stage.ready, Stage.checked, Stage.interrupted, Stage.stepped


@dataclass(slots=True)
class History:
    """What had happened by an optimizer's latest check, and what has since."""

    backward_passes: int = 0  # The scaler's totals at that check.
    made_by_hand: int = 0
    steps: int = 0
    checks: int = 0  # The optimizer's own.
    # Every backward pass has found its last gradients still there. None until one has looked.
    uncleared: bool | None = None
    hooks: list[Any] = field(default_factory=list)
    claimed: list[torch.Tensor] = field(default_factory=list)

    def remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()


class Leftovers:
    def __init__(self, engine: Engine, model: torch.nn.Module | None) -> None:
        self.held = HeldGradients(engine, model)
        self.steps = 0
        self.scale_was_read = False  # The user may then be scaling by other means.
        self._engine = engine
        # Replaced and never changed, since an optimizer may be collected in the middle of a loop.
        self._histories: dict[TrackedOptimizer, History] = {}
        self._backward_passes = self._made_by_hand = 0
        # Replays of a CUDA graph run no Python. They set this, and each check clears its entry.
        self._replayed: torch.Tensor | None = None
        self._lock = threading.RLock()  # Autograd has a thread for each device.
        self._measured = Gradients()
        self._warned = False

    @property
    def captured(self) -> bool:
        return self._replayed is not None

    def add(self, tracked: TrackedOptimizer, optimizer: torch.optim.Optimizer) -> None:
        self._histories = self._histories | {tracked: History()}
        weakref.finalize(optimizer, _forget, weakref.ref(self), weakref.ref(tracked))

    def hold(self) -> None:
        """Call this before anything that may move the scale, and `held.catch_up` after it."""
        if self.held.behind:
            self.held.catch_up()
        engine, waiting = self._engine, []
        for tracked, history in self._histories.items():
            if engine.stage(tracked.number) is not READY:
                is_recent = (
                    engine.checked(tracked.number) and history.made_by_hand == self._made_by_hand
                )
                if is_recent or not self._has_new_gradients(tracked):
                    continue
                self._reopen(tracked)
            theirs = {id(leaf) for other in self._sharers(tracked) for leaf in other.leaves}
            waiting += [p for p in with_gradients(history.claimed) if id(p) not in theirs]
        self.held.hold(waiting)

    # When a backward pass comes.

    def expect_backward(self, scaled: torch.Tensor) -> None:
        if (node := scaled.grad_fn) is None:
            self._made_by_hand += 1
            self.held.expect_gradients()
            return
        if scaled.is_cuda and capturing():
            if self._replayed is None:
                self._replayed = scaled.new_empty(MOST_OPTIMIZERS, dtype=torch.bool)
                self.held.may_widen = False
            self._replayed.fill_(True)
        elif self.held.updates < SEARCHED_UPDATES and self._engine.scaled:
            self.held.search(node, (p for each in self._histories.values() for p in each.claimed))
        node.register_prehook(self._before_backward)

    @never_compiled
    def _before_backward(self, _: Any) -> None:
        if self.held.behind:
            self.held.catch_up()
        self.held.before_backward()
        self._backward_passes += 1
        for tracked, history in self._histories.items():
            stage = self._engine.stage(tracked.number)
            if stage is READY and not history.uncleared:
                continue
            left, stamp = with_gradients(tracked.leaves), tracked.stamp
            if left and stage is STEPPED and stamp and stamp.parameter.grad is not None:
                left = [] if stamp.changed else left  # By zero_grad(set_to_none=False).
            if left and not capturing():  # What a replay will find is not known.
                history.uncleared = self._are_uncleared(tracked, history, left)
                if stage is not READY:
                    self._guard(tracked, history, left)
            else:
                history.uncleared = False
                self._reopen(tracked)

    def _are_uncleared(self, tracked: TrackedOptimizer, history: History, left: Any) -> bool:
        """This waits for the values, so it looks only after a skip and in the first steps."""
        decision = self._engine.decision(tracked.number)
        skipped = decision is not None and not decision.apply
        if history.uncleared is False or not (skipped or history.checks <= 2):
            return False
        census = self._measured.census_of([parameter.grad for parameter in left])
        return census.offenders > 0 if skipped else census.max_abs > 0

    def _guard(self, tracked: TrackedOptimizer, history: History, left: list[Any]) -> None:
        """Sees to it that the pass does not add scaled values to the unscaled ones in `left`."""
        history.remove_hooks()
        pending = self._engine.stage(tracked.number) is CHECKED
        may_be_anothers = self._engine.checked(tracked.number) and len(self._histories) > 1
        if pending and tracked.hides_accumulation and may_be_anothers:
            raise RuntimeError(
                "a backward pass began between unscale_() and step(), and under FSDP there is no "
                "telling whether it adds to those gradients; call step() before it"
            )
        has_halves = tracked.masters is not None and (
            not pending or any(parameter.grad.dtype is torch.float16 for parameter in left)
        )
        if tracked.hides_accumulation or has_halves:
            self._scale_again(tracked, left, [])
            return
        # The pass may be another model's, so nothing is touched until it arrives.
        gradients = [weakref.ref(parameter.grad) for parameter in left]
        hook = functools.partial(_on_arrival, weakref.ref(self), weakref.ref(tracked), gradients)
        history.hooks += (p.register_hook(hook) for p in tracked.leaves if p.requires_grad)

    def _scale_again(self, tracked: TrackedOptimizer, left: list[Any], written: list[Any]) -> None:
        """Brings the gradients of `left`, and those `written`, back to the present scale."""
        # Where another optimizer has had the gradient since, that one does this.
        theirs = {id(p.grad) for other in self._sharers(tracked) for p in other.leaves}
        left = [parameter for parameter in left if id(parameter.grad) not in theirs]
        written = [gradient for gradient in written if id(gradient) not in theirs]
        gradients = written + [parameter.grad for parameter in left]
        for gradient in gradients if tracked.masters is not None else ():
            forget_original(gradient)
        if self._engine.stage(tracked.number) is INTERRUPTED:
            # Some of them may have been applied, and some unscaled. That batch is given up.
            for gradient in gradients:
                gradient.detach().zero_()
        else:
            self._undo_unscaling(tracked, left, written)
        self._reopen(tracked)

    def _undo_unscaling(self, tracked: TrackedOptimizer, left: Any, written: Any = ()) -> None:
        # Masters receive the results for fp16 gradients, and a fused optimizer writes its own.
        number, engine = tracked.number, self._engine
        halves = [p for p in left if is_served(p) and p.grad.dtype is torch.float16]
        apart = set(map(id, halves))
        in_place = [*written, *(p.grad for p in left if id(p) not in apart)]
        unwritten = engine.stage(number) is CHECKED and engine.verdict(number).folded
        self.held.rescale(self.held.widened(halves), Mark.found(number))
        self.held.rescale(in_place, Mark.found(number) if unwritten else Mark.left(number))

    def _sharers(self, tracked: TrackedOptimizer) -> list[TrackedOptimizer]:
        """The other optimizers that may have unscaled one of this one's gradients."""
        others = [each for each in self._histories if each is not tracked and tracked.is_shared]
        return [each for each in others if self._engine.stage(each.number) is not READY]

    # When an optimizer is checked.

    def stage(self, tracked: TrackedOptimizer) -> Stage:
        """The optimizer's stage, which is `ready` again if it has new gradients."""
        history = self._histories[tracked]
        if history.claimed is not tracked.leaves:
            self._claim(tracked, history)
        if self.held.behind:
            self.held.catch_up()
        if (stage := self._engine.stage(tracked.number)) is READY:
            return stage
        # Gradients that come without a backward pass may be new whenever a step has ended.
        unannounced = history.backward_passes == 0 or self._replayed is not None
        step_has_ended = stage is STEPPED and not self._engine.checked(tracked.number)
        if (step_has_ended and unannounced) or self._has_new_gradients(tracked):
            self.start_afresh(tracked)
            return READY
        return stage

    def _claim(self, tracked: TrackedOptimizer, history: History) -> None:
        mine, known = set(map(id, tracked.leaves)), set(map(id, history.claimed))
        for other in self._histories:
            if other is not tracked and (common := mine.intersection(map(id, other.leaves))):
                other.is_shared = tracked.is_shared = True
                known |= common
        earlier, history.claimed = set(map(id, history.claimed)), tracked.leaves
        history.uncleared = None  # That may have been true only of parameters that have gone.
        present = with_gradients(tracked.leaves)
        kept = [p for p in present if id(p) in earlier]
        if history.hooks and len(kept) < len(present):
            self._scale_again(tracked, kept, [])  # The pass arrived where there was no hook yet.
        self.held.claim([parameter for parameter in tracked.leaves if id(parameter) not in known])

    def start_afresh(self, tracked: TrackedOptimizer) -> None:
        """For gradients that came from no backward pass of which we heard."""
        if self._backward_passes == 0 or self._replayed is not None:
            self.held.after_unheard_backward()
        self._reopen(tracked)
        for other in self._sharers(tracked) if tracked.is_shared else ():
            if self._engine.stage(other.number) is STEPPED:
                self._reopen(other)

    def _has_new_gradients(self, tracked: TrackedOptimizer) -> bool:
        """A backward pass tells us so itself. This is for replays, and gradients set by hand."""
        history, stamp, number = self._histories[tracked], tracked.stamp, tracked.number
        announced = history.made_by_hand != self._made_by_hand
        unseen = history.backward_passes == self._backward_passes
        pending = self._engine.stage(number) is CHECKED
        if pending and self._engine.checked(number):
            # The user may be clipping them, or doing anything else to them.
            return announced and (stamp is None or stamp.changed)
        if (
            stamp is None
            or (stamp.replaced if pending else stamp.changed)
            or (announced and unseen)
        ):
            return True
        return self._replayed is not None and not capturing() and bool(self._replayed[number])

    def was_kept_for_later(self, tracked: TrackedOptimizer) -> bool:
        """Whether gradients that were unscaled before an update still await their step."""
        stamp = tracked.stamp
        return self._histories[tracked].steps != self.steps or not (stamp is None or stamp.changed)

    def begin_check(self, tracked: TrackedOptimizer) -> bool:
        """Returns whether a skipped step's gradients were never cleared."""
        if tracked.is_shared:
            self._take_over_shared(tracked)
        history = self._histories[tracked]
        uncleared, history.uncleared = history.uncleared, None
        if uncleared and tracked.masters is None and tracked.stamp and tracked.stamp.replaced:
            uncleared = False  # New gradients were assigned.
        if history.checks >= 2 and not (self._backward_passes or self._made_by_hand):
            self._refuse_unscaled_losses()
        history.backward_passes, history.made_by_hand = self._backward_passes, self._made_by_hand
        history.steps, history.checks = self.steps, history.checks + 1
        if self._replayed is not None:
            self._replayed[tracked.number].fill_(False)
        if uncleared and (decision := self._engine.decision(tracked.number)) and decision.apply:
            if not self._warned:
                self._warned = True
                logger.warning("gradients are adding up from step to step; is zero_grad() missing?")
            return False
        return uncleared is True

    def _refuse_unscaled_losses(self) -> None:
        if self._engine.scaled and not self.scale_was_read:
            raise RuntimeError(
                "no backward pass has gone through a scaled loss, so unscaling would shrink the "
                "gradients to nothing; call scaler.scale(loss).backward()"
            )

    def _take_over_shared(self, tracked: TrackedOptimizer) -> None:
        remaining = {id(parameter): parameter for parameter in with_gradients(tracked.leaves)}
        for other in self._sharers(tracked):
            if self._has_new_gradients(other):
                self._reopen(other)
                continue
            common = [remaining.pop(id(p)) for p in other.leaves if id(p) in remaining]
            self._undo_unscaling(other, common)
            for parameter in common:
                use_again(parameter.grad)

    def end_shared_check(self, tracked: TrackedOptimizer) -> None:
        """What it did to a shared gradient is no sign that another optimizer has new ones."""
        for other in self._sharers(tracked):
            other.take_stamp()

    def _reopen(self, tracked: TrackedOptimizer) -> None:
        if (history := self._histories[tracked]).hooks:
            history.remove_hooks()
        if tracked.masters is not None:
            tracked.masters.loans.take_back()
        self._engine.reopen(tracked.number)


# What the model and the optimizer hold of us is weak, so that they keep no scaler alive.


def _forget(owner: "weakref.ref[Leftovers]", gone: "weakref.ref[TrackedOptimizer]") -> None:
    if (leftovers := owner()) is not None and (tracked := gone()) is not None:
        histories = dict(leftovers._histories)
        histories.pop(tracked).remove_hooks()
        leftovers._histories = histories


@never_compiled
def _on_arrival(owner: Any, reached: Any, gradients: list[Any], _: Any) -> None:
    leftovers, tracked = owner(), reached()
    if leftovers is not None and tracked is not None:
        with leftovers._lock:
            if leftovers._engine.stage(tracked.number) is not READY:
                alive = [gradient for each in gradients if (gradient := each()) is not None]
                leftovers._scale_again(tracked, [], alive)
