"""Hands tensors of any kind to the kernels, which take dense ones of three types."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from . import _native
from ._native import Evidence, Pass
from ._shards import Shards, mesh_of, sum_of_parts

CPU = -1
# By the id of a master weight: the fp16 values that its gradient is to be made from.
Sources = dict[int, torch.Tensor]
# For each gradient its extremes, or nothing if it is missing or all zero.
Fingerprints = list[list[float]]


@contextlib.contextmanager
def stream_of(device: int) -> Iterator[int]:
    """Makes the GPU current, and gives the address of its current stream."""
    with torch.cuda.device(device):
        yield torch.cuda.current_stream().cuda_stream


class Gradients:
    """One optimizer's gradients, from `collect()` until `release()`."""

    def __init__(self) -> None:
        self.native = _native.Gradients()
        self.regular = True  # Every gradient went to the kernels as it was.
        # Tensors that PyTorch multiplies, as the kernels saw a copy or another rank counts them.
        self._others: list[torch.Tensor] = []

    def collect(
        self, groups: list[dict[str, Any]], shards: Shards | None, sources: Sources
    ) -> None:
        counts_plain = shards is None or shards.counts_plain
        self._others = []
        if counts_plain:
            rest = self.native.collect(groups, sources)
        else:
            everyone = [parameter for group in groups for parameter in group["params"]]
            self.native.clear(len(everyone))
            rest = [(n, each) for n, each in enumerate(everyone) if each.grad is not None]
        self.regular = not rest
        for position, parameter in rest:
            gradient: Any = parameter.grad
            if id(parameter) in sources:
                gradient.copy_(sources[id(parameter)])
            if mesh_of(gradient) is not None:
                if (summed := sum_of_parts(gradient)) is not None:
                    self._others.append(gradient._local_tensor.detach())
                    gradient = summed
                self._add(
                    position, gradient._local_tensor, shards is None or shards.counts(gradient)
                )
                continue
            if gradient.layout is torch.strided and 0 in gradient.stride():
                gradient.data = gradient.contiguous()  # It cannot be written as it is.
            self._add(position, gradient, counts_plain)

    def collect_tensors(self, tensors: Sequence[torch.Tensor | None]) -> None:
        self._others = []
        self.native.clear(len(tensors))
        for position, tensor in enumerate(tensors):
            if tensor is not None:
                self._add(position, tensor, counted=True)

    def _add(self, position: int, tensor: torch.Tensor, counted: bool) -> None:
        tensor = tensor.detach()
        if tensor.is_sparse:
            # Entries with the same index overflow only in their sum.
            written, measured = tensor._values(), tensor.coalesce()._values().clone()
        else:
            written = measured = tensor if tensor.layout is torch.strided else tensor.values()
            if counted and self.native.put(position, written):
                return
        self._others.append(written)
        if not counted:
            return
        if measured.is_complex():
            measured = torch.view_as_real(measured.resolve_conj())
        copy = measured.as_subclass(torch.Tensor).to(
            measured.dtype if measured.element_size() == 2 else torch.float32,
            memory_format=torch.contiguous_format,
            copy=True,
        )
        if not self.native.put(position, copy):
            served = "CUDA devices and the CPU" if hasattr(_native, "Resident") else "only the CPU"
            raise ValueError(
                f"a gradient is on the device {tensor.device}, but this build of scalekeeper "
                f"serves {served}. It is built with CUDA where pip finds nvcc."
            )

    def run(self, kind: Pass, multiplier: float) -> Evidence:
        evidence = Evidence()
        for device in self.native.devices:
            if device == CPU:
                self.native.run(evidence, device, kind, multiplier, 0)
                continue
            with stream_of(device) as stream:
                self.native.run(evidence, device, kind, multiplier, stream)
        if self._others and kind is not Pass.census:
            for tensor in self._others:
                tensor.mul_(multiplier)
        return evidence

    def release(self) -> None:
        """Lets go of the tensors, so that `zero_grad()` can free them."""
        self.native.clear(0)
        self._others = []


def name_parameter(groups: list[dict[str, Any]], position: int, known: Mapping[int, str]) -> str:
    """From `known`, by id, or else from the optimizer, or else by place and shape."""
    g, n = 0, position
    while n >= len(groups[g]["params"]):
        g, n = g + 1, n - len(groups[g]["params"])
    parameter = groups[g]["params"][n]
    return (
        known.get(id(parameter))
        or (groups[g]["param_names"][n] if "param_names" in groups[g] else None)
        or f"parameter {n} of group {g}, of shape {tuple(parameter.shape)}"
    )


def fingerprints(parameters: list[torch.Tensor], sources: Sources) -> Fingerprints:
    def of(gradient: Any) -> list[float]:
        gradient = getattr(gradient, "_local_tensor", gradient)
        if gradient is not None and gradient.layout is not torch.strided:
            gradient = (gradient.coalesce() if gradient.is_sparse else gradient).values()
        if gradient is None or gradient.numel() == 0:
            return []
        extremes: list[float] = torch.stack(gradient.detach().real.aminmax()).tolist()
        return extremes if any(extremes) else []

    return [of(sources.get(id(parameter), parameter.grad)) for parameter in parameters]
