"""The all-gather of a check."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from . import _native
from ._devices import HOST

Groups = list[Any]  # Gathering over each in turn reaches all the ranks that share a scaler.


def device_for(group: Any, wanted: torch.device) -> torch.device:
    """Where the group communicates: on `wanted` if it does so natively, and else on its own."""
    pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
    # gloo takes a GPU's tensors only by copying them to the host.
    kinds = [kind for kind, backend in pairs if kind == "cpu" or backend != "gloo"]
    if wanted.type in kinds:
        return wanted
    if "cpu" in kinds:
        return HOST
    bound: torch.device | None = getattr(group, "bound_device_id", None)
    return bound or torch.device(kinds[0], getattr(torch, kinds[0]).current_device())


def _gather(groups: Groups, buffers: list[torch.Tensor]) -> None:
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    for group, mine, everyone in zip(groups, buffers, buffers[1:], strict=False):
        gather(everyone, mine, group)


def _gather_from_host(
    groups: Groups, buffers: list[torch.Tensor], ends: list[torch.Tensor]
) -> None:
    buffers[0].copy_(ends[0])
    _gather(groups, buffers)
    ends[1].copy_(buffers[-1])


class Exchange:
    """Buffers for every rank's findings, which the engine reads and writes as they are."""

    def __init__(self, groups: Groups, shards: bool, wanted: torch.device) -> None:
        self.groups = groups
        self.device = device_for(groups[0], wanted)
        counts = [1]
        for group in groups:
            counts.append(counts[-1] * dist.get_world_size(group))

        def buffers_on(device: torch.device, counts: list[int]) -> list[torch.Tensor]:
            with torch.inference_mode(False):
                sizes = [count * _native.SHARE_BYTES for count in counts]
                return [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]

        def ranks(buffers: list[torch.Tensor], gather: Any) -> _native.Ranks:
            addresses = buffers[0].data_ptr(), buffers[-1].data_ptr()
            return _native.Ranks(dist.get_rank(), counts[-1], shards, *addresses, gather)

        buffers = buffers_on(self.device, counts)
        # For a decision that is made on the group's device, and for one that the host makes.
        self.direct = self.through_host = ranks(
            buffers, functools.partial(_gather, groups, buffers)
        )
        if self.device != HOST:
            ends = buffers_on(HOST, [1, counts[-1]])
            staged = functools.partial(_gather_from_host, groups, buffers, ends)
            self.through_host = ranks(ends, staged)
