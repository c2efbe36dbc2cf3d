"""Which devices the kernels serve, and what the extension needs of PyTorch on them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from . import _native
from ._reporting import logger

HOST = torch.device("cpu")
Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Keeps torch.compile out of a function, whose numbers it would take for constants."""
    return cast("Function", torch._disable_dynamo(function))


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def gpu_device(index: int) -> torch.device:
    return HOST if _native.EMULATED else torch.device("cuda", index)


@functools.cache
def has_kernels(device: torch.device) -> bool:
    """Probes a device on its first use."""
    if device.type == "cpu":
        return True
    if device.type == "meta":
        raise ValueError("a gradient is on the device meta, which holds no values")
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    obstacle = _native.probe(device.index) if is_nvidia else "its kernels are for NVIDIA and CPUs"
    if obstacle:
        logger.warning(
            "on %s, scalekeeper measures gradients with PyTorch's operations, which is slower: %s",
            device,
            obstacle,
        )
    return not obstacle


def allocate(index: int, size: int) -> torch.Tensor:
    """Bytes on that GPU, or pinned ones for a negative index. The extension calls this."""
    if index < 0:
        return torch.empty(size, dtype=torch.uint8, device=HOST, pin_memory=not _native.EMULATED)
    return torch.empty(size, dtype=torch.uint8, device=gpu_device(index))
