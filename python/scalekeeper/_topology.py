"""Which ranks share a scaler, from what the user and the model declare. Nothing is guessed."""

import gc
import math
import sys
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ._exchange import Exchange, Groups
from ._gradients import mesh_of
from ._reporting import logger

UNDECLARED = (
    "this job has several ranks, but the GradScaler was not told which of them train this model. "
    "It does not communicate, so only the gradients steer the scale, and a NaN loss lowers it. "
    "Pass model= (the DDP or FSDP module) or process_group=, which is False for separate models."
)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def ranks_of(group: Any) -> frozenset[int]:
    return frozenset(dist.get_process_group_ranks(group))


def _describe(group: Any) -> tuple[list[int] | None, str]:
    if not is_distributed() or group is dist.group.WORLD:
        return None, ""
    return sorted(ranks_of(group)), dist.get_backend_config(group)


def _find(described: tuple[list[int] | None, str]) -> Any:
    if described[0] is None:
        return dist.group.WORLD
    for group in dist.distributed_c10d._world.pg_group_ranks:
        if isinstance(group, dist.ProcessGroup) and _describe(group) == tuple(described):
            return group
    raise RuntimeError(
        f"this GradScaler was made for a process group of the ranks {described[0]}, which this job "
        "does not have; make a new one, and give it this one's state_dict()"
    )


def _ranks_of_mesh(mesh: Any) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


@dataclass
class Sharing:
    """How one optimizer's gradients are shared out. The default is that this rank has them all."""

    exchange: Exchange | None = None
    loss_is_local: bool = False  # Some ranks that may train this model are not asked.
    is_logging_rank: bool = True
    counted: bytes = b""  # For each plain parameter, whether this rank adds it to the norm.
    counted_meshes: frozenset[Any] = frozenset()
    _by_spec: dict[Any, bool] = field(default_factory=dict)

    def counts(self, gradient: Any) -> bool:
        """The same for a DTensor, whose copies are counted on the first rank that has one."""
        if (known := self._by_spec.get(gradient._spec)) is None:
            mesh = gradient.device_mesh
            places = zip(gradient.placements, mesh.get_coordinate(), strict=True)
            is_copy = any(n for way, n in places if way.is_replicate())
            known = self.exchange is None or (mesh in self.counted_meshes and not is_copy)
            self._by_spec[gradient._spec] = known
        return known


ALONE = Sharing()
SILENT = Sharing(loss_is_local=True)


def _fewest(groups: Groups) -> Groups:
    """Groups that reach the same ranks, each of them once."""
    kept: Groups = []
    for group in sorted(groups, key=dist.get_world_size, reverse=True):
        if not any(ranks_of(group) <= ranks_of(other) for other in kept):
            kept.append(group)
    reached = math.prod(map(dist.get_world_size, kept))
    return [dist.group.WORLD] if len(kept) > 1 and reached >= dist.get_world_size() else kept


class Topology:
    def __init__(
        self,
        model: torch.nn.Module | None,
        process_group: "dist.ProcessGroup | Literal[False] | None",
        sharded: bool,
        warns: bool = True,
    ) -> None:
        self.model = model
        self._process_group = process_group
        # Of a copy or an unpickled scaler, which has no model: its groups, to be looked up.
        self._stored: dict[str, Any] | None = None
        self._copies: Groups = []
        self._sharded = sharded
        # Of all the optimizers so far. They share a scale, so they share the ranks too.
        self.meshes: set[Any] = set()
        self._warned = not warns
        self._kinds_in_ddp: set[bool] = set()  # Whether undeclared parameters were DDP's.

    def facts(self) -> dict[str, Any]:
        """The groups as plain values, since they cannot be copied or pickled."""
        if self._stored is not None:
            return self._stored
        given = self._process_group
        return {
            "given": given and _describe(given),
            "copies": list(map(_describe, self._of_model())),
        }

    def take_facts(self, facts: dict[str, Any]) -> None:
        self._stored = facts

    @property
    def process_group(self) -> Any:
        if self._stored is not None and is_distributed():
            given, self._copies = self._stored["given"], list(map(_find, self._stored["copies"]))
            self._process_group, self._stored = given and _find(given), None
        return self._process_group

    def _modules(self, kind: type[Any] | None) -> list[Any]:
        if self.model is None or kind is None or self.process_group is False:
            return []
        return [module for module in self.model.modules() if isinstance(module, kind)]

    def ddp_modules(self) -> list[DistributedDataParallel]:
        return self._modules(DistributedDataParallel)

    def _fsdp_modules(self) -> list[Any]:
        # It is slow to import, and in use only if somebody has.
        package = sys.modules.get("torch.distributed.fsdp")
        return self._modules(getattr(package, "FullyShardedDataParallel", None))

    def _of_model(self) -> Groups:
        groups: Groups = [module.process_group for module in self.ddp_modules()]
        groups += [getattr(module, "_inter_node_pg", None) for module in self._fsdp_modules()]
        return [group for group in dict.fromkeys(groups + self._copies) if group]

    def groups_of_copies(self) -> Groups:
        """Those whose ranks hold copies of the gradients, or of a whole set of shards."""
        given = self.process_group
        return self._of_model() + ([given] if given and not self._sharded else [])

    def sharing(self, parameters: list[torch.Tensor]) -> Sharing:
        if not is_distributed() or (dist.get_world_size() == 1 and not self.process_group):
            return ALONE
        of_model = [] if self.model is None else list(self.model.parameters())
        self.meshes |= set(map(mesh_of, parameters + of_model)) - {None}
        span, span_groups = self._span()
        in_parts = self._sharded and self.process_group is not False
        parts = [self.process_group or dist.group.WORLD] if in_parts else []
        copies = self.groups_of_copies()
        sharded_ids = self._sharded_by_fsdp(parameters)
        groups = _fewest(span_groups + parts + copies)
        declared = bool(parts or copies or self._fsdp_modules()) or self.process_group is False
        undeclared = not declared and len(span) < dist.get_world_size()
        if undeclared and not self._warned:
            self._warned = True
            logger.warning("%s", UNDECLARED)
        if not groups:
            return SILENT if undeclared else ALONE

        shards = bool(span_groups or parts)
        sharing = Sharing(
            Exchange(groups, shards, parameters[0].device),
            loss_is_local=undeclared,
            is_logging_rank=not any(map(dist.get_rank, groups)),
        )
        if shards:
            # Of several copies of the span, that which has a group's first rank is counted.
            first_copy = all(
                min(ranks_of(group)) in span for group in copies if not ranks_of(group) <= span
            )
            counts_plain = first_copy and dist.get_rank() == min(span)
            flags = (first_copy if id(p) in sharded_ids else counts_plain for p in parameters)
            sharing.counted = bytes(flags)
            sharing.counted_meshes = frozenset(
                mesh for mesh in self.meshes if first_copy and min(span) in _ranks_of_mesh(mesh)
            )
        return sharing

    def refuse_partial_replicas(self, parameters: list[torch.Tensor]) -> None:
        """A rank's own gradients would steer its scale away from that of the other replicas."""
        modules = (o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel))
        replicated = {id(p) for ddp in modules for p in getattr(ddp, "_module_parameters", ())}
        self._kinds_in_ddp |= {id(p) in replicated for p in parameters if p.requires_grad}
        if len(self._kinds_in_ddp) > 1:
            raise ValueError(
                "this GradScaler steps some parameters that DDP averages and some that it does "
                "not, so the ranks must agree on the scale; pass the DDP module as model="
            )

    def _span(self) -> tuple[frozenset[int], Groups]:
        """The ranks that together hold one copy of each gradient, and groups that reach them."""
        options = [(_ranks_of_mesh(mesh), mesh.get_all_groups()) for mesh in self.meshes]
        options += [(ranks_of(m.process_group), [m.process_group]) for m in self._fsdp_modules()]
        if not options:
            return frozenset({dist.get_rank()}), []
        span, groups = max(options, key=lambda option: len(option[0]))
        if len(span) < dist.get_world_size() and all(ranks <= span for ranks, _ in options):
            return span, groups
        everyone = self.process_group if len(span) < dist.get_world_size() else None
        return ranks_of(everyone or dist.group.WORLD), [everyone or dist.group.WORLD]

    def _sharded_by_fsdp(self, parameters: list[torch.Tensor]) -> set[int]:
        """The ids of those plain tensors that are shards."""
        modules = self._fsdp_modules()
        marks = ("_fsdp_flattened", "_is_flat_param")
        flattened = any(getattr(p, mark, False) for p in parameters for mark in marks)
        if flattened and not (modules or self._sharded or self.process_group is False):
            raise ValueError(
                "these parameters belong to FullyShardedDataParallel, so each rank may have only a "
                "part of the gradients; pass the wrapped model to GradScaler as model="
            )
        handles = [module._handle for module in modules if module._handle is not None]
        flat = [handle.flat_param for handle in handles if handle.uses_sharded_strategy]
        return {id(p) for each in flat for p in (each, *(each._params or ()))}
