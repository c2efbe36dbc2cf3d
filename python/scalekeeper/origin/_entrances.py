"""Keeps hooks on the modules where a pass may begin, while the model changes."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from ._hooks import Hooks
from ._modules import Structure, compiled_wrappers, entrances

_awaiting_statistics: "weakref.WeakKeyDictionary[Entrances, None]" = weakref.WeakKeyDictionary()


class Entrances:
    """Until they are `needed`, as for statistics or a replay, the model pays for no hook."""

    def __init__(self, model: nn.Module, hooks: Hooks, needed: Callable[[], bool]) -> None:
        self.hooks = hooks
        self.was_called = False  # In this step, as far as the hooks saw.
        self._model, self._needed = model, needed
        self._structure = Structure(model)
        self._expects_statistics = False
        self._wrappers: list[nn.Module] | None = None  # Compiled ones, once they were looked for.

    def place(self) -> None:
        if self._needed() or self._expects_statistics:
            _awaiting_statistics.pop(self, None)
            self.hooks.move_to([*entrances(self._model), *(self._wrappers or ())])
        else:
            _register_globally()
            _awaiting_statistics[self] = None
            self.hooks.move_to([])

    def follow_model(self, on_change: Callable[[], None]) -> None:
        """Between steps, for modules that have been put into the model or around it."""
        if self._expects_statistics or self._structure.has_changed():
            self._structure, self._expects_statistics = Structure(self._model), False
            on_change()
            self.place()
        elif self.hooks.modules and not self.was_called and self._wrappers is None:
            # Compiled code leaves our hooks out, but those of its wrapper run before it.
            self._wrappers = compiled_wrappers(self.hooks.modules)
            self.place()
        self.was_called = False

    def on_addition(self, parent: nn.Module) -> None:
        """It may bring the model's first statistics, so the next step is watched from its start."""
        # PyTorch announces a new norm layer's buffers, but not `Sequential.insert`.
        if parent in self._structure or isinstance(parent, _NormBase):
            self._expects_statistics = True
            self.place()

    def close(self) -> None:
        _awaiting_statistics.pop(self, None)
        self.hooks.move_to([])


@functools.cache
def _register_globally() -> None:
    """For good: a finalizer that removed a hook could do so while PyTorch iterates over them."""
    nn.modules.module.register_module_buffer_registration_hook(_on_registration)
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, value: Any) -> None:
    if not torch.compiler.is_compiling() and parent._buffers.get(name) is None:
        for reference in _awaiting_statistics.keyrefs():  # A copy, as a finalizer may change it.
            if (each := reference()) is not None:
                each.on_addition(parent)
