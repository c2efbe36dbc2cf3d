"""Runs chosen modules in fp32. Parameters keep their types, and the state dict its keys."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ._modules import inside_wrapper, is_within, named_modules, require_module, sharded_modules
from ._tensors import HALVES

Undo = Callable[[], None]

# Outside autocast these refuse mixed types. Products take the narrow type, as under autocast.
PRODUCTS = {"linear", "bilinear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}
PRODUCTS |= {"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "prelu"}
PRODUCTS |= {"conv_transpose3d", "scaled_dot_product_attention", "multi_head_attention_forward"}
NORMS = {"layer_norm", "group_norm", "batch_norm", "instance_norm", "rms_norm"}
IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def _to(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.dtype in (*HALVES, torch.float32) else value
    return (
        type(value)(_to(dtype, each) for each in value) if type(value) in (list, tuple) else value
    )


def _half_beside_fp32(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    """The narrow type, if the operands are of two."""
    half, full = None, False
    for value in (*args, *kwargs.values()):
        for each in value if type(value) in (list, tuple) else (value,):
            if isinstance(each, torch.Tensor):
                half = each.dtype if each.dtype in HALVES else half
                full = full or each.dtype == torch.float32
    return half if full else None


def _call_in(dtype: torch.dtype, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    new_args = _to(dtype, args)
    new_kwargs = {key: _to(dtype, value) for key, value in kwargs.items()}
    result = func(*new_args, **new_kwargs)
    if func in (F.batch_norm, F.instance_norm):  # They update their running statistics.
        pairs = [*zip(args[1:3], new_args[1:3], strict=True)]
        pairs += [(kwargs[key], new_kwargs[key]) for key in kwargs if key.startswith("running_")]
        for old, new in pairs:
            if old is not new:
                old.copy_(new)
    return result


class _Widen(TorchFunctionMode):
    """Inside a kept module: fp16 weights are widened as they are used, and nothing is narrowed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("half", "bfloat16"):
            return args[0].float()
        if name in ("to", "type"):
            args = [torch.float32 if _is_half_type(each) else each for each in args]
        if _is_half_type(kwargs.get("dtype")) and name != "view":
            kwargs = {**kwargs, "dtype": torch.float32}
        in_place = name in IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if not in_place and "out" not in kwargs and _half_beside_fp32(args, kwargs):
            return _call_in(torch.float32, func, tuple(args), kwargs)
        result = func(*args, **kwargs)
        return _to(torch.float32, result) if name == "embedding" else result


def _is_half_type(value: Any) -> bool:
    return isinstance(value, torch.dtype) and value in HALVES


class _Narrow(TorchFunctionMode):
    """Elsewhere in a model with fp16 weights: takes a kept module's fp32 results back to fp16."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in PRODUCTS and (half := _half_beside_fp32(args, kwargs)):
            return _call_in(half, func, args, kwargs)
        if name in NORMS and (half := _half_beside_fp32(args, kwargs)):
            return _call_in(torch.float32, func, args, kwargs).to(half)
        return func(*args, **kwargs)


def _forward_in_fp32(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lambda t: _to(torch.float32, t), (args, kwargs))
    with torch.autocast("cpu", enabled=False), _cuda_autocast_off(), _Widen():
        return forward(*args, **kwargs)


def _cuda_autocast_off() -> Any:
    return torch.autocast("cuda" if torch.is_autocast_enabled() else "cpu", enabled=False)


def _forward_beside_fp32(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _Narrow():
        return forward(*args, **kwargs)


def _wrapper_of(module: nn.Module) -> Any:
    return getattr(vars(module).get("forward"), "func", None)


def _wrap(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """A partial, unlike a closure, follows the module when that is copied or pickled."""
    forward: Any = module.forward
    if _wrapper_of(module) is _forward_beside_fp32:
        forward = forward.args[0]
    module.forward = functools.update_wrapper(
        functools.partial(wrapper, forward), forward, updated=()
    )


def _has_half_weights(module: nn.Module) -> bool:
    return any(each.dtype in HALVES for each in module.parameters(recurse=False))


def resolve(model: nn.Module, names: Iterable[str]) -> list[str]:
    """The names without those of wrappers, such as DDP's "module". Refuses unknown ones."""
    plain = {id(module): name for name, module in named_modules(model)}
    known = {
        name: plain[id(module)] for name, module in model.named_modules(remove_duplicate=False)
    }
    known |= {name: name for name, _ in named_modules(model)}
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"the model has no module named {', '.join(map(repr, unknown))}; "
            "names are those of model.named_modules()"
        )
    return [known[name] for name in names]


def _forget_compiled_code() -> None:
    """An older torch.compile does not notice that a module's `forward` was replaced."""
    if torch.__version__ < "2.11" and "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def move_to_fp32(model: nn.Module, regions: list[str]) -> Undo:
    """Every module in a region is wrapped, as activation checkpointing may call any of them."""
    modules = [(n, each) for n, each in named_modules(model) if inside_wrapper(each) is None]
    before = [(module, vars(module).get("forward")) for _, module in modules]
    sharded = bool(sharded_modules(model))  # FSDP may narrow the weights as it gathers them.
    narrow = bool(regions) and (sharded or any(_has_half_weights(each) for _, each in modules))
    for name, module in modules:
        wrapper = _wrapper_of(module)
        if any(is_within(name, region) for region in regions):
            if wrapper is not _forward_in_fp32:
                _wrap(module, _forward_in_fp32)
        elif narrow and wrapper not in (_forward_in_fp32, _forward_beside_fp32):
            around = any(is_within(region, name) for region in regions)
            if around or next(module.parameters(recurse=False), None) is not None:
                _wrap(module, _forward_beside_fp32)
    _forget_compiled_code()

    def undo() -> None:
        for module, forward in before:
            vars(module).pop("forward", None)
            if forward is not None:
                module.forward = forward
        _forget_compiled_code()

    return undo


def require_movable(model: nn.Module) -> None:
    if any(isinstance(each, nn.DataParallel) for each in model.modules()):
        raise ValueError(
            "modules cannot be moved to fp32 under nn.DataParallel; use DistributedDataParallel"
        )


def keep_in_fp32(model: nn.Module, names: Iterable[str]) -> None:
    """From now on the named modules compute in fp32 and return fp32, in training and inference.

    It holds under autocast, and with fp16 or bf16 weights. `names` are those of
    `model.named_modules()`, such as `scaler.fp32_modules`.
    """
    require_module(model)
    require_movable(model)
    move_to_fp32(model, resolve(model, [names] if isinstance(names, str) else list(names)))
