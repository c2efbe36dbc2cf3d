"""Gradients that wait for their optimizer's step while the scale moves.

They are multiplied along with it: at once if their optimizer is known, and otherwise before the
next backward pass or at their optimizer's first check.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ._engine import Engine
from ._gradients import Gradients
from ._native import Mark
from ._optimizer import Stamp
from .masters import is_served, widen

# For this many updates, each loss's graph is searched for parameters that no optimizer has claimed.
SEARCHED_UPDATES = 16
UPDATE, BACKWARD = Mark.update(), Mark.backward()


def with_gradients(parameters: Iterable[torch.Tensor]) -> list[Any]:
    return [parameter for parameter in parameters if parameter.grad is not None]


def _parameters_under(root: Any) -> list[torch.Tensor]:
    nodes, seen = [root], {root}
    for node in nodes:
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    leaves = [getattr(node, "variable", None) for node in nodes]
    for node in nodes:  # A reentrant checkpoint hides its graph, but knows what it runs.
        function = getattr(node, "run_function", None)
        function = getattr(function, "func", function)
        if isinstance(module := getattr(function, "__self__", function), torch.nn.Module):
            leaves += (parameter for parameter in module.parameters() if parameter.requires_grad)
    return [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]


def _unchanged(stamps: list[Stamp]) -> list[torch.Tensor]:
    return [stamp.parameter for stamp in stamps if not stamp.changed]


class HeldGradients:
    def __init__(self, engine: Engine, model: torch.nn.Module | None) -> None:
        self.updates = 0
        self.behind: list[Stamp] = []  # Still at the scale from before an update.
        self.may_widen = True  # A CUDA graph needs its gradients to stay where they are.
        self._engine = engine
        self._may_have_moved = False  # The scale, since the last gradients were made.
        self._model = model
        # The model's parameters that neither an optimizer nor a scaled loss has shown so far.
        self._unseen: list[torch.Tensor] = []
        self._lists = {"held": Gradients(), "other": Gradients()}
        self._unclaimed: Any = None  # A weak set of parameters, while there are any.
        self._unclaimed_behind: list[Stamp] = []

    def rescale(self, gradients: list[Any], mark: Mark) -> None:
        """Brings gradients from the marked scale to the present one."""
        if gradients and self._engine.scaled:
            collected = self._lists["held" if mark is UPDATE else "other"]
            try:
                collected.collect_tensors(gradients)
                self._engine.rescale(collected.native, mark, mark is UPDATE)
            finally:
                collected.release()

    def widened(self, parameters: list[Any]) -> list[torch.Tensor]:
        """Their gradients. With master weights these may be fp32, and then lose nothing."""
        for parameter in parameters if self.may_widen and self._engine.scaled else ():
            if is_served(parameter):
                widen(parameter)
        return [parameter.grad for parameter in parameters]

    def hold(self, parameters: list[torch.Tensor]) -> None:
        """Call this before anything that may move the scale, and `catch_up` after it."""
        self.updates += 1
        self._may_have_moved = True
        if self._unclaimed is not None:
            self._unclaimed_behind = list(map(Stamp, with_gradients(self._unclaimed)))
        if parameters:
            self._engine.note(UPDATE)
            self.behind = list(map(Stamp, parameters))

    def catch_up(self) -> None:
        """Doing this twice is harmless, so it also mends what an interrupt has left undone."""
        parameters = _unchanged(self.behind)
        gradients = self.widened(parameters)
        self.behind = list(map(Stamp, parameters))
        self.rescale(gradients, UPDATE)
        self.behind = []

    def search(self, root: Any, claimed: Iterable[torch.Tensor]) -> None:
        """Notes the other parameters that a backward pass from `root` will reach."""
        known = set(map(id, claimed))
        if self._model is not None:
            trained = (p for p in self._model.parameters() if p.requires_grad)
            self._unseen = [parameter for parameter in trained if id(parameter) not in known]
        self._note_unclaimed([p for p in _parameters_under(root) if id(p) not in known])

    def _note_unclaimed(self, parameters: list[torch.Tensor]) -> None:
        if parameters:
            self._unclaimed = self._unclaimed or WeakIdKeyDictionary()
            self._unclaimed.update((parameter, None) for parameter in parameters)
            self._forget_unseen(parameters)

    def _forget_unseen(self, parameters: list[torch.Tensor]) -> None:
        seen = set(map(id, parameters))
        self._unseen = [parameter for parameter in self._unseen if id(parameter) not in seen]

    def _after_backward(self, before: list[Stamp]) -> None:
        same = set(map(id, _unchanged(before)))
        self._note_unclaimed([p for p in with_gradients(self._unseen) if id(p) not in same])

    def expect_gradients(self) -> None:
        """New ones are about to be made, at the present scale."""
        if self._unclaimed_behind:
            waiting = [
                p for p in _unchanged(self._unclaimed_behind) if p in (self._unclaimed or ())
            ]
            self._unclaimed_behind = []
            self.rescale(self.widened(waiting), BACKWARD)
        self._engine.note(BACKWARD)
        self._may_have_moved = False

    def before_backward(self) -> None:
        self.expect_gradients()
        if self._unseen:
            before = list(map(Stamp, with_gradients(self._unseen)))
            autograd = torch.autograd.Variable._execution_engine
            autograd.queue_callback(functools.partial(self._after_backward, before))

    def after_unheard_backward(self) -> None:
        """It may have written to any gradient."""
        self._unclaimed_behind = []
        self.expect_gradients()

    def claim(self, parameters: list[torch.Tensor]) -> None:
        """An optimizer has shown these for the first time."""
        for parameter in parameters if self._unclaimed else ():
            self._unclaimed.pop(parameter, None)
        self._unclaimed = self._unclaimed or None
        self._forget_unseen(parameters)
        if self._may_have_moved:
            self.rescale(self.widened(with_gradients(parameters)), BACKWARD)
