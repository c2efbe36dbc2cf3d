"""Traces the user's own steps, from the model's first call to each check."""

import threading

import torch
from torch import nn

from .._devices import capturing
from . import _eager
from ._origin import Origin
from ._places import in_backward
from ._tensors import faults_in, measurable
from ._tracer import Tracer


class LiveTrace:
    """Of one step. Between steps, and so in evaluation and data loading, nothing is traced."""

    def __init__(self, model: nn.Module) -> None:
        self.origin: Origin | None = None
        self._model = model
        self._thread = threading.get_ident()
        self._tracer = Tracer(model)
        self._losses: list[torch.Tensor] = []
        self._started = False

    def prepare(self) -> None:
        """Before the step, as compiled code would call no hook. `close` undoes it."""
        _eager.hold(self)

    def start(self) -> None:
        # Autograd and other threads have mode stacks of their own.
        if threading.get_ident() == self._thread and not in_backward():
            self._started = True
            self._tracer.start()

    def note_call(self, module: nn.Module) -> None:
        self._tracer.note_call(module)
        self.start()

    def note_evaluation(self) -> None:
        """Training may be over, and must not leave the model uncompiled."""
        if not self._started:
            _eager.release(self)

    def note_loss(self, loss: torch.Tensor) -> None:
        self._tracer.stop()
        if capturing():
            return
        self._losses.append(loss.detach())
        # Tracing from here on would take a bad loss that it did not see being made for an input.
        if self._tracer.blame([loss]) or all(faults_in(t) is None for t in measurable([loss])):
            self.start()

    def stop(self) -> None:
        """Before a check, while the gradients are as the backward pass left them."""
        self._tracer.stop()
        losses, self._losses = self._losses, []
        if self.origin is not None or not self._started:
            return
        tracer, gradients = self._tracer, [each.grad for each in self._model.parameters()]
        origin = tracer.blame_step(losses, gradients)
        # Some frameworks take the gradients away during the backward pass.
        if origin is None and tracer.latest_in_backward and all(g is None for g in gradients):
            origin = tracer.latest_in_backward.origin
        self.origin = origin if tracer.error is None else None

    def close(self) -> None:
        self._tracer.stop()
        _eager.release(self)
