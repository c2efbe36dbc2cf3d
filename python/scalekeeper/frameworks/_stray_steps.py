"""Steps that bypass the framework, as those of an optimizer that it has not prepared do.

PyTorch's hook on all optimizers shows them. They concern us only if the gradients come from the
framework's backward pass.
"""

import functools
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from .._devices import never_compiled
from .._grad_scaler import GradScaler
from .._native import Stage
from .._optimizer import Stamp, TrackedOptimizer
from ..masters import leaves_of, parameters_of
from ._clipping import stage_of

if TYPE_CHECKING:
    from ._scaler import AttachedScaler

STILL_SCALED = (
    "{} is stepping on gradients that are still multiplied by the loss scale, because its steps "
    "bypass the framework. Pass it to accelerator.prepare() or fabric.setup(), or return it from "
    "configure_optimizers(), and step the optimizer that the framework gives back."
)


class _Step(NamedTuple):
    scaler: GradScaler
    tracked: TrackedOptimizer
    hidden: list[tuple[torch.Tensor, torch.Tensor | None]]  # Parameters and their gradients.


class StraySteps:
    by_a_scaler = False  # Any attached scaler is stepping an optimizer, so that step is not stray.
    latest: "weakref.ref[StraySteps]"  # Of the framework that made the latest backward pass.

    def __init__(self, scaler: "AttachedScaler") -> None:
        self.in_backward = False
        self._scaler = scaler
        # By a parameter: whether the last backward pass that reached it was the framework's.
        self._reached: Any = WeakIdKeyDictionary()
        self._left: Any = WeakIdKeyDictionary()  # A stamp of the gradient as that pass left it.
        self._just_reached: list[torch.Tensor] = []
        self._guards = weakref.WeakKeyDictionary[Optimizer, GradScaler]()
        self._under_way = weakref.WeakKeyDictionary[Optimizer, _Step]()

    def begin_backward(self) -> None:
        StraySteps.latest = weakref.ref(self)
        _register_globally()
        self.in_backward = True
        if self._under_way:  # An exception has ended them.
            self._under_way.clear()

    def end_backward(self) -> None:
        self.in_backward = False
        while self._just_reached:
            if (parameter := self._just_reached.pop()).grad is not None:
                self._left[parameter] = Stamp(weakref.proxy(parameter))  # Or it would never go.

    def _was_changed(self, parameter: Any) -> bool:
        """The user may then have unscaled the gradient, or made another."""
        stamp: Stamp | None = self._left.get(parameter)
        return stamp is None or stamp.changed

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if has_closure or optimizer in self._under_way:  # The second is a call of `super().step`.
            return
        if (scaler := self._scaler_for(optimizer)) is not None:
            tracked, apply = scaler._decide(optimizer)
            # A hook cannot cancel the step, but optimizers pass over parameters with no gradient.
            skipped = [] if apply else [*leaves_of(optimizer), *parameters_of(optimizer)]
            self._under_way[optimizer] = _Step(scaler, tracked, [(p, p.grad) for p in skipped])
            for parameter in skipped:
                parameter.grad = None

    def after_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if has_closure and self._scaler._engine.scaled:
            self._scaler_for(optimizer)  # Only now are there gradients to refuse.
        elif (step := self._under_way.pop(optimizer, None)) is not None:
            for parameter, gradient in step.hidden:
                parameter.grad = gradient
            step.tracked.step(optimizer, False, (), {})  # This only ends the step.
            step.scaler.update()

    def _scaler_for(self, optimizer: Optimizer) -> GradScaler | None:
        """The one that is to check this step, if any is."""
        scaler = self._scaler
        first = next((leaf for leaf in leaves_of(optimizer) if leaf.grad is not None), None)
        stage = stage_of(scaler, optimizer) if optimizer in scaler._optimizers else Stage.ready
        if first is None or stage is not Stage.ready:
            return scaler if stage is Stage.checked else None
        reached = self._was_reached(first)
        if scaler._engine.scaled and reached and not self._was_changed(first):
            raise RuntimeError(STILL_SCALED.format(type(optimizer).__name__))
        if scaler._engine.scaled or reached is False:
            return None
        if optimizer in scaler.optimizers:
            return scaler
        if optimizer not in self._guards:  # Not every rank need step it, so it is checked alone.
            self._guards[optimizer] = GradScaler(
                scaler._device, guard=True, patience=scaler.patience, process_group=False
            )
        return self._guards[optimizer]

    def _was_reached(self, parameter: torch.Tensor) -> bool | None:
        """None the first time, when it is not known."""
        if (reached := self._reached.get(parameter)) is None:
            self._reached[parameter] = False
            if parameter.requires_grad and parameter.is_leaf:
                hook = functools.partial(_note_gradient, weakref.ref(self))
                parameter.register_post_accumulate_grad_hook(hook)
        return reached  # type: ignore[no-any-return]


def _note_gradient(owner: "weakref.ref[StraySteps]", parameter: torch.Tensor) -> None:
    if (steps := owner()) is not None:
        steps._reached[parameter] = steps.in_backward
        if steps.in_backward:
            steps._just_reached.append(parameter)


@functools.cache
def _register_globally() -> None:
    """For good: a finalizer that removed a hook could do so while PyTorch iterates over them."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    # With `found_inf`, another scaler is stepping it.
    if not (StraySteps.by_a_scaler or hasattr(optimizer, "found_inf")):
        _tell("before_step", optimizer, args, kwargs)


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not StraySteps.by_a_scaler:
        _tell("after_step", optimizer, args, kwargs)


@never_compiled
def _tell(event: str, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Of an optimizer that steps through another, only the inner one is looked at."""
    is_wrapper = any(isinstance(member, Optimizer) for member in vars(optimizer).values())
    if (steps := StraySteps.latest()) is not None and not is_wrapper:
        has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
        getattr(steps, event)(optimizer, has_closure)
