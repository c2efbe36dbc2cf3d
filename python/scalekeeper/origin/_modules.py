"""Names a model's modules alike, however the model is wrapped."""

import gc
import sys
from collections.abc import Container, Iterator
from typing import Any

from torch import nn

# The attributes under which torch.compile, checkpoint_wrapper and FSDP hold what they wrap.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
REPLICATORS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")


def inside_wrapper(module: nn.Module) -> nn.Module | None:
    """What `module` wraps, if it is no more than a wrapper."""
    keys = ("module",) if isinstance(module, REPLICATORS) else WRAPPED
    return next((module._modules[key] for key in keys if key in module._modules), None)


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := inside_wrapper(module)) is not None:
        module = inner
    return module


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def is_within(name: str, region: str) -> bool:
    return not region or name == region or name.startswith(region + ".")


def named_modules(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Outermost first. A wrapper has the name of what it wraps, and a shared module has several."""
    yield name, model
    inner = inside_wrapper(model)
    for key, child in model._modules.items():
        if child is not None:
            yield from named_modules(child, name if child is inner else join(name, key))


def names_by_id(model: nn.Module) -> dict[int, str]:
    return {id(module): name for name, module in reversed(list(named_modules(model)))}


def entrances(model: nn.Module) -> list[nn.Module]:
    """Where a forward pass may begin: at the model or, if it is never called, at its children."""
    found = [model]
    while (inner := inside_wrapper(found[-1])) is not None:
        found.append(inner)
    if isinstance(found[-1], CONTAINERS):  # Each child is a model of its own.
        return found + [each for child in found[-1].children() for each in entrances(child)]
    pending = list(found[-1].children())
    while pending:
        child = pending.pop()
        if isinstance(child, CONTAINERS):
            pending.extend(child.children())
        else:
            found.append(child)
    return found


def all_modules() -> Iterator[nn.Module]:
    """In the whole process. It is slow."""
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    return (each for each in modules if "_modules" in vars(each))


def compiled_wrappers(modules: Container[int]) -> list[nn.Module]:
    """What `torch.compile` has returned for the modules with these ids."""
    kind = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", None)
    wrappers = (each for each in all_modules() if isinstance(each, kind)) if kind else ()
    return [each for each in wrappers if id(inside_wrapper(each)) in modules]


class Structure:
    """Which modules and buffers a model has. Comparing is far quicker than walking the model."""

    def __init__(self, model: nn.Module) -> None:
        # TorchScript's tables are not dictionaries, and never change.
        modules = [each for each in model.modules() if isinstance(each._modules, dict)]
        self._ids = set(map(id, modules))
        self._children = [each._modules for each in modules]
        self._former_children = [dict(each) for each in self._children]
        self._buffers = [each._buffers for each in modules]
        self._count = sum(map(len, self._buffers))
        self._unset = [(b, name) for b in self._buffers for name in b if b[name] is None]

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._ids

    def has_changed(self) -> bool:
        return (
            self._children != self._former_children
            or sum(map(len, self._buffers)) != self._count
            or any(buffers.get(name) is not None for buffers, name in self._unset)
        )


def sharded_modules(model: nn.Module) -> list[Any]:
    """Those that FSDP2 manages."""
    homes = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")
    kinds = tuple(filter(None, (getattr(sys.modules.get(h), "FSDPModule", None) for h in homes)))
    return [module for module in model.modules() if isinstance(module, kinds)]
