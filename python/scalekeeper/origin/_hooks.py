"""Hooks that neither keep their owner alive nor follow the model into its copies."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

Callback = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]


class _Hook:
    def __init__(self, method: Callable[..., None]) -> None:
        self.method = weakref.WeakMethod(method)

    def __call__(self, *arguments: Any) -> None:
        # Compiled code leaves the hook out, and so needs no graph break for it.
        if not torch.compiler.is_compiling():
            _call(self, arguments)


def _call(hook: _Hook, arguments: tuple[Any, ...]) -> None:
    if (method := hook.method()) is not None:
        method(*arguments)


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
    def __init__(
        self,
        before_call: Callback,
        after_load: Callable[[nn.Module, Any], None] | None = None,
        before_save: Callable[..., None] | None = None,
    ) -> None:
        self.modules: dict[int, nn.Module] = {}
        self._handles: list[Any] = []
        self._hook = _Hook(before_call)
        self._load_hook = None if after_load is None else _Hook(after_load)
        self._save_hook = None if before_save is None else _Hook(before_save)

    def move_to(self, modules: Iterable[nn.Module]) -> None:
        """They come first, and so see the arguments as the caller gave them."""
        wanted = {id(each): each for each in modules if not _is_scripted(each)}
        if wanted and wanted.keys() == self.modules.keys():
            return
        self._remove()
        self.modules = wanted
        for module in self.modules.values():
            handle = module.register_forward_pre_hook(self._hook, prepend=True, with_kwargs=True)
            self._keep(module._forward_pre_hooks, handle)
            if self._load_hook is not None:
                handle = module.register_load_state_dict_post_hook(self._load_hook)
                self._keep(module._load_state_dict_post_hooks, handle)
            if self._save_hook is not None:
                handle = module.register_state_dict_pre_hook(self._save_hook)
                self._keep(module._state_dict_pre_hooks, handle)

    def _keep(self, table: dict[int, Any], handle: Any) -> None:
        vars(table)["__reduce_ex__"] = _ReduceWithoutOurs(table)
        self._handles.append((table, handle))

    def _remove(self) -> None:
        while self._handles:
            table, handle = self._handles[-1]
            handle.remove()
            if not any(isinstance(each, _Hook) for each in table.values()):
                vars(table).pop("__reduce_ex__", None)
            self._handles.pop()
