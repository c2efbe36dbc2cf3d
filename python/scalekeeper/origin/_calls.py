"""Keeps the outermost calls of a model's modules, so that they can be made again."""

import contextlib
import sys
from collections import deque
from collections.abc import Container
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ._modules import REPLICATORS
from ._places import in_method_of
from ._state import RandomState
from ._tensors import faults_in, measurable

DEVICES = ("cpu", "cuda")
MAX_CALLS = 256  # In one step. The latest are kept.


def _for_replay(module: nn.Module) -> nn.Module:
    """Without DDP, which would expect a reduction, and without torch.compile."""
    key = "module" if isinstance(module, REPLICATORS) else "_orig_mod"
    inner = module._modules.get(key)
    return module if inner is None else _for_replay(inner)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _holds_fault(values: list[Any]) -> bool:
    found = (faults_in(each) for each in measurable(values))
    return any(faults is not None and not faults.only_negative_inf for faults in found)


class Data:
    """The batch that the model's own code was given, as far as it is known."""

    def __init__(self, batch: Any = None) -> None:
        tensors = (each for each in tree_leaves(batch) if isinstance(each, torch.Tensor))
        self._tensors = [(each, each._version) for each in tensors if not each.is_inference()]

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def was_bad(self) -> bool:
        return _holds_fault([each for each, version in self._tensors if each._version == version])


class ModelCall:
    """The arguments are copied, since the model or the data loader may write to them."""

    def __init__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], data: "Data | None"
    ) -> None:
        """`data` is what the arguments were made from, or None if they are the data themselves."""
        self.called, self._data = module, data
        self._arguments = tree_map_only(torch.Tensor, _copy, (args, kwargs))
        self._random_state = RandomState()
        self._training = module.training
        self._autocast = {
            device: torch.get_autocast_dtype(device)
            for device in DEVICES
            if torch.is_autocast_enabled(device)
        }

    def has_bad_data(self) -> bool:
        """An Inf or NaN among the arguments may instead come from code that is not repeated."""
        arguments = tree_leaves(self._arguments)
        if self._data is not None:
            return self._data.was_bad()
        is_computed = any(getattr(each, "requires_grad", False) for each in arguments)
        return not is_computed and _holds_fault(arguments)

    def repeat(self) -> Any:
        module = _for_replay(self.called)
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, self._arguments)
        with contextlib.ExitStack() as stack:
            if self.called.training != self._training:
                for each in module.modules():
                    stack.callback(setattr, each, "training", each.training)
                    each.training = self._training
            for device in DEVICES:
                if device in self._autocast or torch.is_autocast_enabled(device):
                    dtype = self._autocast.get(device)
                    stack.enter_context(torch.autocast(device, dtype, dtype is not None))
            self._random_state.restore()
            return module(*args, **kwargs)


def callers(module: nn.Module | None, members: Container[int]) -> tuple[set[int], bool]:
    """The other members that are being called, and whether one's replay would repeat this call.

    A wrapper's would not. Nor would that of a module whose call was redirected from `forward`, as
    Lightning's is to `training_step`.
    """
    called: set[int] = set()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "_call_impl":
            variables = frame.f_locals
            caller: Any = variables.get("self")
            if caller is not module and id(caller) in members:
                redirected = variables.get("forward_call", caller.forward) != caller.forward
                if not redirected and _for_replay(caller) is caller:
                    return called, True
                called.add(id(caller))
        frame = frame.f_back
    return called, False


class Calls:
    def __init__(self, model: nn.Module) -> None:
        self.batch: Data | None = None  # While a framework runs the model's own code on one.
        self.has_begun = False  # A module has been called since the last loss.
        self._model = model
        self._calls: deque[ModelCall] = deque(maxlen=MAX_CALLS)

    def note(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        members: Container[int],
    ) -> None:
        """From a hook that all of `members` have."""
        called, covered = callers(module, members)
        if covered:
            return
        data = self.batch
        if self._calls and id(self._calls[-1].called) in called:
            data = self._calls.pop()._data
        elif data is None and self.has_begun and in_method_of(self._model):
            data = Data()
        self.has_begun = True
        self._calls.append(ModelCall(module, args, kwargs, data))

    def take(self) -> list[ModelCall]:
        calls = list(self._calls)
        self._calls.clear()
        self.has_begun = False
        return calls
