"""Sums the gradients of fp16 parameters in fp32."""

import weakref

import torch
from torch.nn.parallel import DistributedDataParallel


def widen(half: torch.Tensor) -> None:
    """From here on, autograd keeps the parameter's gradient in fp32."""
    gradient, half.grad = half.grad, None
    half.grad_dtype = torch.float32
    half.grad = None if gradient is None else gradient.float()


class Sums:
    """DDP takes only gradients of the parameter's type, so it is shown one pass at a time."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = weakref.proxy(ddp)
        self._halves: list[weakref.ref[torch.Tensor]] = []
        self._aside: list[tuple[torch.Tensor, torch.Tensor | None]] = []  # During a pass.
        self._queued_for = -1
        self._unsynced = False

    @staticmethod
    def of(model: torch.nn.Module) -> "Sums | None":
        ddp = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
        return None if ddp is None else _of_module.setdefault(ddp, Sums(ddp))

    def add(self, half: torch.Tensor) -> None:
        if half.requires_grad:
            half.grad_dtype = None
            half.register_hook(self._on_gradient)  # type: ignore[no-untyped-call]
            self._halves.append(weakref.ref(half))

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
            self._aside.append((half, None if along else earlier))

    @torch.no_grad()
    def end_pass(self) -> None:
        # A checkpointed segment's own backward pass ends while DDP still needs its gradients.
        if torch._C._current_autograd_node() is not None:
            return
        aside, self._aside = self._aside, []
        for half, earlier in aside:
            if half.grad is None:
                half.grad = earlier
            else:
                half.grad = half.grad.float() if earlier is None else earlier.add_(half.grad)


_of_module = weakref.WeakKeyDictionary[DistributedDataParallel, Sums]()
