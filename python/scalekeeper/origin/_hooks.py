"""Forward pre-hooks that neither keep their owner alive nor follow the model into its copies."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

Callback = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]


class _Hook:
    def __init__(self, method: Callback) -> None:
        self.method = weakref.WeakMethod(method)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Compiled code leaves the hook out, and so needs no graph break for it.
        if not torch.compiler.is_compiling():
            _call(self, module, args, kwargs)


def _call(hook: _Hook, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (method := hook.method()) is not None:
        method(module, args, kwargs)


class _ReduceWithoutOurs:
    """The `__reduce_ex__` of a module's table of hooks, which pickle and deepcopy ask for."""

    def __init__(self, table: dict[int, Any]) -> None:
        self._table = weakref.ref(table)

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        items = (self._table() or {}).items()
        return OrderedDict, (), None, None, (i for i in items if not isinstance(i[1], _Hook))


def _is_scripted(module: nn.Module) -> bool:
    """TorchScript's modules take no hooks."""
    return any(kind.__name__ == "ScriptModule" for kind in type(module).__mro__)


class Hooks:
    def __init__(self, modules: Iterable[nn.Module], method: Callback) -> None:
        self.modules = {id(each): each for each in modules if not _is_scripted(each)}
        self._handles: list[Any] = []
        self._hook = _Hook(method)

    def add(self) -> None:
        """They come first, and so see the arguments as the caller gave them."""
        self.remove()
        for module in self.modules.values():
            table = module._forward_pre_hooks
            vars(table)["__reduce_ex__"] = _ReduceWithoutOurs(table)
            handle = module.register_forward_pre_hook(self._hook, prepend=True, with_kwargs=True)
            self._handles.append((table, handle))

    def remove(self) -> None:
        while self._handles:
            table, handle = self._handles[-1]
            handle.remove()
            if not any(isinstance(each, _Hook) for each in table.values()):
                vars(table).pop("__reduce_ex__", None)
            self._handles.pop()
