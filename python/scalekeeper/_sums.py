"""Sums the gradients of fp16 parameters in fp32."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

Hook = Callable[[torch.Tensor | None], torch.Tensor | None]


class Sums:
    """A gradient stays in fp16 until a second backward pass adds to it."""

    def add(self, half: torch.Tensor) -> None:
        half.grad_dtype = None  # Any.
        # A hook needs this to be true, and outlasts it.
        trainable = half.requires_grad
        half.requires_grad_().register_hook(self._hook_for(weakref.ref(half)))  # type: ignore[no-untyped-call]
        half.requires_grad_(trainable)

    def _hook_for(self, parameter: weakref.ref[Any]) -> Hook:
        def widen(gradient: torch.Tensor | None) -> torch.Tensor | None:
            half = parameter()
            if gradient is None or half is None or half.grad is None:
                return None
            half.grad = half.grad.float()
            return gradient.float() if gradient.is_sparse or half.grad.is_sparse else None

        return widen

    def end_pass(self) -> None:
        pass


class SumsUnderDDP(Sums):
    """DDP takes only gradients of the parameter's type, so it is shown one pass at a time."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = weakref.proxy(ddp)
        self._halves: list[weakref.ref[torch.Tensor]] = []
        self._aside: list[tuple[torch.Tensor, torch.Tensor | None]] = []  # During a pass.
        self._queued_for = -1
        self._unsynced = False

    def _hook_for(self, parameter: weakref.ref[Any]) -> Hook:
        self._halves.append(parameter)
        return self._on_gradient

    def _on_gradient(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if not self._aside:
            self._begin_pass()
        backward_pass = torch._C._current_graph_task_id()
        if self._queued_for != backward_pass:
            self._queued_for = backward_pass
            # Queued twice, to come after the callback in which DDP finishes its all-reduce.
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: engine.queue_callback(self.end_pass))
        return None if gradient is None else gradient.half()

    def _begin_pass(self) -> None:
        syncs = self._ddp.require_forward_param_sync
        # What was summed under no_sync() has still to be averaged, and goes along with this pass.
        along, self._unsynced = syncs and self._unsynced, not syncs
        for half in (each for ref in self._halves if (each := ref()) is not None):
            earlier = half.grad
            half.grad = earlier.half() if along and earlier is not None else None
            self._aside.append((half, None if along or earlier is None else earlier.float()))

    @torch.no_grad()
    def end_pass(self) -> None:
        # A checkpointed segment's own backward pass ends while DDP still needs its gradients.
        if torch._C._current_autograd_node() is not None:
            return
        aside, self._aside = self._aside, []
        for half, earlier in aside:
            if earlier is not None:
                half.grad = earlier if half.grad is None else earlier.add_(half.grad)


_of_module = weakref.WeakKeyDictionary[DistributedDataParallel, Sums]()


def sums_for(model: torch.nn.Module) -> Sums:
    ddp = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
    return Sums() if ddp is None else _of_module.setdefault(ddp, SumsUnderDDP(ddp))
