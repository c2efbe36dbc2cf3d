"""Hands tensors of any kind to the engine, whose kernels take dense ones of three types."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _native
from ._devices import has_kernels
from ._native import Census, Pass
from ._torch_census import Other, census_of_others

# Gives master weights their gradients, and may put some into the engine's list itself.
Lender = Callable[[_native.Gradients | None, bytes], None]
# Whether this rank adds a DTensor's local part to the norm.
Counts = Callable[[Any], bool]


def mesh_of(tensor: torch.Tensor) -> Any:
    """A DTensor's device mesh, or None."""
    return getattr(tensor, "device_mesh", None)


def _multiply(tensors: list[torch.Tensor], multiplier: float) -> None:
    for tensor in tensors:
        tensor.mul_(multiplier)


class Gradients:
    """A list of gradients, from `collect()` until `release()`."""

    def __init__(self) -> None:
        self.native = _native.Gradients()
        self.first_fp16: int | None = None  # Among those that the kernels do not take.
        # What PyTorch's operations measure and multiply, in place of the kernels.
        self._measured: list[Other] = []
        self._written: dict[int, torch.Tensor] = {}

    def collect(
        self,
        parameters: list[torch.Tensor],
        counted: bytes = b"",
        counts: Counts | None = None,
        lend: Lender | None = None,
    ) -> None:
        """`counted` has a byte for each plain parameter's gradient, or none if all count."""
        self._forget_others()
        self.native.start(len(parameters))
        served = bool(parameters) and has_kernels(parameters[0].device)
        if lend is not None:
            lend(self.native if served else None, counted)
        if served:
            rest = self.native.collect(parameters, counted)
        else:
            rest = [n for n, parameter in enumerate(parameters) if parameter.grad is not None]
        for position in rest:
            gradient: Any = parameters[position].grad
            if mesh_of(gradient) is None:
                self._add(position, gradient, not counted or counted[position] != 0)
            else:
                self._add_dtensor(position, gradient, counts)
        self._hand_over_others()

    def collect_tensors(self, tensors: list[torch.Tensor | None]) -> None:
        self._forget_others()
        rest: Sequence[int]
        if (first := next((t for t in tensors if t is not None), None)) is None or has_kernels(
            first.device
        ):
            rest = self.native.collect_tensors(tensors, [])
        else:
            self.native.start(len(tensors))
            rest = [n for n, tensor in enumerate(tensors) if tensor is not None]
        for position in rest:
            tensor: Any = tensors[position]
            self._add(position, getattr(tensor, "_local_tensor", tensor), counted=True)
        self._hand_over_others()

    def _add_dtensor(self, position: int, gradient: Any, counts: Counts | None) -> None:
        if not any(way.is_partial() for way in gradient.placements):
            self._add(position, gradient._local_tensor, counts is None or counts(gradient))
            return
        from torch.distributed.tensor import Replicate  # Slow to import.

        # Each rank holds a term of a sum, and only the sum says whether the gradient is finite.
        ways = [Replicate() if way.is_partial() else way for way in gradient.placements]
        summed = gradient.detach().redistribute(placements=ways)
        local = gradient._local_tensor.detach()
        self._written[id(gradient)] = local
        self._add_other(position, summed._local_tensor, counts is None or counts(summed))

    def _add(self, position: int, gradient: torch.Tensor, counted: bool) -> None:
        tensor = gradient
        if type(tensor) is not torch.Tensor and not _wraps_others(tensor):
            tensor = tensor.as_subclass(torch.Tensor)
        if has_kernels(tensor.device) and self.native.add(position, tensor, counted):
            return
        if tensor.layout is torch.strided and 0 in tensor.stride() and tensor.numel() > 0:
            gradient.data = gradient.contiguous()  # Values that share a place cannot be written.
            if 0 not in gradient.stride():
                self._add(position, gradient, counted)
                return
        if id(gradient) in self._written:
            return
        written = measured = tensor.detach()
        if tensor.is_sparse:
            # Entries with the same index overflow only in their sum.
            written, measured = written._values(), written.coalesce()._values()
        elif tensor.layout is not torch.strided:
            written = measured = written.values()
        self._written[id(gradient)] = written
        self._add_other(position, measured, counted)

    def _add_other(self, position: int, measured: torch.Tensor, counted: bool) -> None:
        if measured.is_complex():
            measured = torch.view_as_real(measured.resolve_conj())
        if measured.dtype is torch.float16 and self.first_fp16 is None:
            self.first_fp16 = position
        self._measured.append(Other(position, measured, counted))

    def _hand_over_others(self) -> None:
        if self._measured:
            self.native.put_others(
                functools.partial(census_of_others, self._measured),
                functools.partial(_multiply, list(self._written.values())),
            )

    def release(self) -> None:
        """Lets go of the tensors, so that `zero_grad()` can free them."""
        self.native.start(0)
        self._forget_others()

    def _forget_others(self) -> None:
        self.first_fp16, self._measured, self._written = None, [], {}

    def census_of(self, tensors: list[torch.Tensor | None]) -> Census:
        """Of tensors of any type and layout, on any device. It waits for them."""
        try:
            self.collect_tensors(tensors)
            return self.native.run(Pass.census, 1)
        finally:
            self.release()


def _wraps_others(tensor: torch.Tensor) -> bool:
    """Whether a subclass keeps its values somewhere other than in its own memory."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
