"""Sums the gradients of fp16 parameters in fp32."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from .stand_ins import forget_original

Hook = Callable[[torch.Tensor | None], torch.Tensor | None]

_hooks: Any = WeakIdKeyDictionary()


def _set_hook(parameter: torch.Tensor, hook: Hook) -> None:
    """In place of any earlier one of ours. It outlasts freezing."""
    if parameter in _hooks:
        _hooks[parameter].remove()
    trainable = parameter.requires_grad
    _hooks[parameter] = parameter.requires_grad_().register_hook(hook)
    parameter.requires_grad_(trainable)


def is_served(parameter: torch.Tensor) -> bool:
    """Whether it is an fp16 parameter with a master, and so may have an fp32 gradient."""
    return parameter.dtype is torch.float16 and parameter in _hooks


def widen(half: Any) -> None:
    if half.grad_dtype is None:
        half.grad = half.grad.float()
    else:  # Between DDP's forward and backward passes.
        half.grad.data = half.grad.float()


def _widen_for_good(half: Any) -> None:
    gradient, half.grad = half.grad, None
    half.grad_dtype = torch.float32
    half.grad = None if gradient is None else gradient.float()


class Sums:
    """A gradient stays in fp16 until a second backward pass adds to it."""

    def add(self, half: torch.Tensor) -> None:
        half.grad_dtype = None  # Any.
        _set_hook(half, self._hook_for(weakref.ref(half)))

    def _hook_for(self, parameter: weakref.ref[Any]) -> Hook:
        sparse = False

        def before_adding(gradient: torch.Tensor | None) -> None:
            nonlocal sparse
            half = parameter()
            if gradient is None or half is None or sparse:
                return
            if gradient.is_sparse:  # Which cannot be added to a gradient of another type.
                sparse = True
                half.register_post_accumulate_grad_hook(_widen_for_good)
            elif half.grad is not None:
                forget_original(half.grad)
                widen(half)

        return before_adding

    def end_pass(self) -> None:
        pass


class SumsUnderDDP(Sums):
    """DDP takes only gradients of the parameter's type, so it is shown one pass at a time."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._syncs = True  # The coming backward pass is averaged.
        self._ddp = weakref.ref(ddp)
        self._halves: dict[int, weakref.ref[torch.Tensor]] = {}
        self._aside: list[tuple[torch.Tensor, torch.Tensor | None]] = []  # During a pass.
        self._queued_for = -1
        self._unsynced = False
        ddp.register_forward_pre_hook(_before_forward)
        for parameter in ddp.parameters():  # DDP goes to work on the first gradient of any.
            if parameter.requires_grad:
                _set_hook(parameter, self._on_any_gradient)

    def _hook_for(self, parameter: weakref.ref[Any]) -> Hook:
        self._halves[id(parameter())] = parameter
        return self._on_any_gradient

    def _living(self) -> list[torch.Tensor]:
        return [half for ref in self._halves.values() if (half := ref()) is not None]

    def expect_pass(self, syncs: bool) -> None:
        """Has autograd deliver fp16, which it agrees to only while no fp32 gradient is there."""
        self.end_pass()
        self._syncs = syncs
        for half in self._living():
            earlier, half.grad = half.grad, None
            half.grad_dtype = torch.float16
            if earlier is not None:
                half.grad = (
                    earlier.half() if earlier.is_sparse else half.new_empty(()).expand_as(half)
                )
                half.grad.data = earlier

    def _on_any_gradient(self, _: torch.Tensor | None) -> None:
        if self._ddp() is None:
            return
        if not self._aside:
            self._begin_pass()
        backward_pass = torch._C._current_graph_task_id()
        if self._queued_for != backward_pass:
            self._queued_for = backward_pass
            # Queued twice, to come after the callback in which DDP finishes its all-reduce.
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: engine.queue_callback(self.end_pass))

    def _begin_pass(self) -> None:
        # What was summed under no_sync() has still to be averaged, and goes along with this pass.
        along, self._unsynced = self._syncs and self._unsynced, not self._syncs
        for half in self._living():
            earlier, half.grad = half.grad, None
            if along and earlier is not None:
                half.grad, earlier = earlier.half(), None
            self._aside.append((half, None if earlier is None else earlier.float()))

    @torch.no_grad()
    def end_pass(self) -> None:
        # A checkpointed segment's own backward pass ends while DDP still needs its gradients.
        if torch._C._current_autograd_node() is not None:
            return
        aside, self._aside = self._aside, []
        for half in self._living():
            half.grad_dtype = None
        for half, earlier in aside:
            if earlier is not None:
                latest = half.grad
                if latest is not None:
                    earlier += latest.float() if latest.is_sparse else latest
                half.grad = earlier


_of_module = weakref.WeakKeyDictionary[torch.nn.Module, SumsUnderDDP]()


def _before_forward(ddp: Any, _: Any) -> None:
    if torch.is_grad_enabled() and (sums := _of_module.get(ddp)) is not None:
        sums.expect_pass(ddp.require_backward_grad_sync)


def sums_for(model: torch.nn.Module) -> Sums:
    ddp = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
    if ddp is None:
        return Sums()
    if ddp not in _of_module:
        _of_module[ddp] = SumsUnderDDP(ddp)
    return _of_module[ddp]
