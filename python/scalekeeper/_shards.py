"""Which ranks hold the parts of an optimizer's gradients, and which of them counts each part."""

from typing import Any

import torch
import torch.distributed as dist


def mesh_of(tensor: torch.Tensor) -> Any:
    """A DTensor's device mesh, or None."""
    return getattr(tensor, "device_mesh", None)


def sum_of_parts(gradient: Any) -> Any:
    """A reduced copy of a DTensor whose ranks hold terms of a sum. None for any other."""
    if not any(way.is_partial() for way in gradient.placements):
        return None
    from torch.distributed.tensor import Replicate  # Slow to import.

    ways = [Replicate() if way.is_partial() else way for way in gradient.placements]
    summed = gradient.detach().redistribute(placements=ways)
    return summed.clone()  # Over one rank, it would still be the gradient's own memory.


def _ranks_of(mesh: Any) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


class Shards:
    """The ranks that together hold one copy of each gradient are its span.

    A tensor on a smaller mesh, or a plain one, is repeated across the span and is counted once.
    """

    def __init__(self, parameters: list[torch.Tensor], group: Any, declared: bool) -> None:
        """`declared`: beyond the span, the ranks of `group` hold further parts and not copies."""
        meshes = {mesh: _ranks_of(mesh) for mesh in set(map(mesh_of, parameters)) - {None}}
        job = frozenset(dist.get_process_group_ranks(group or dist.group.WORLD))
        widest = max(meshes, key=lambda mesh: len(meshes[mesh]), default=None)
        span = meshes.get(widest, frozenset({dist.get_rank()}))
        if not all(ranks <= span for ranks in meshes.values()):
            span = job
        declared = declared or any(getattr(p, "_fsdp_flattened", False) for p in parameters)

        self.counts_plain = dist.get_rank() == min(span)
        self._counted = {mesh for mesh, ranks in meshes.items() if min(span) in ranks}
        # Gathering over each of these in turn covers all the parts.
        self.groups: list[Any] = [] if widest is None else widest.get_all_groups()
        if len(job) > 1 and (span == job or (declared and span < job)):
            self.groups = [group]
        self.has_replicas = span < job and not declared

    def counts(self, gradient: Any) -> bool:
        mesh = gradient.device_mesh
        places = zip(gradient.placements, mesh.get_coordinate(), strict=True)
        return mesh in self._counted and not any(n for way, n in places if way.is_replicate())
