"""What the tracer asks of a tensor."""

import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from .._gradients import Gradients, _wraps_others

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
MEASURED = (*FLOATS, torch.complex64, torch.complex128)
PLAIN = (torch.Tensor, torch.nn.Parameter)


class Faults(NamedTuple):
    total: int
    # An attention mask holds -Inf on purpose, but never NaN or +Inf.
    only_negative_inf: bool


class _Lists(threading.local):
    """One for each thread, as autograd has a thread for each GPU."""

    def __init__(self) -> None:
        self.gradients = Gradients()


_lists = _Lists()


def faults_in(tensor: torch.Tensor) -> Faults | None:
    """By the census kernels. It waits for the tensor."""
    if tensor.dtype in (torch.float64, torch.complex128):  # The census would round them to fp32.
        tensor = tensor.masked_fill(tensor.isfinite(), 0)
    elif 0 in tensor.stride():  # The census would give it memory of its own.
        tensor = tensor.detach()
    census = _lists.gradients.census_of([tensor])
    count = census.offenders
    return Faults(count, census.negative_inf == count) if count else None


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's shard, or a sparse tensor's values."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor._values() if tensor.is_sparse else tensor


def is_measurable(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.dtype in MEASURED
        and (type(value) in PLAIN or not _wraps_others(value))
        and value.layout is torch.strided
        and not (value.is_meta or value.is_nested or value._is_zerotensor())
    )


def measurable(values: Iterable[Any]) -> list[torch.Tensor]:
    """The floating-point tensors among `values`, and in lists among them."""
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += measurable(value)
        elif is_measurable(value):
            found.append(value)
        elif type(value) in PLAIN and value.is_sparse:
            found += measurable([value._values()])
    return found


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
