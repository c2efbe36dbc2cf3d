"""Makes the ranks of a job take the same decisions."""

import itertools
import math
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist

from ._native import Evidence
from ._session import Session, logger

# DDP's ranks leave their backward pass together, so an answer takes moments if it comes at all.
TIMEOUT = timedelta(seconds=30)

ADVICE = (
    "Pass process_group=False to GradScaler if the ranks train separate models, or the "
    "process_group whose ranks share this one. With uneven inputs, use Join([model, scaler])."
)

_channels = itertools.count()


def gather(evidence: Evidence, group: Any, device: torch.device | str) -> list[Evidence]:
    """Every rank's evidence, in one small collective."""
    evidence.set_rank(dist.get_rank())
    mine = torch.frombuffer(bytearray(evidence.to_bytes()), dtype=torch.uint8).to(device)
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, mine, group)
    return [Evidence.from_bytes(bytes(row)) for row in torch.stack(everyone).tolist()]


class Meeting:
    """Exchanges small messages through the job's store.

    Unlike a collective, that can time out cleanly, and cannot be mistaken for one of DDP's.
    """

    def __init__(self, group: Any) -> None:
        self._members = dist.get_process_group_ranks(group or dist.group.WORLD)
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"scalekeeper/{restart}/{next(_channels)}/{self._members[0]}"
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        self._round = 0

    def settle(self, mine: bytes, judge: Callable[[list[bytes]], bytes]) -> bytes | None:
        """The first rank judges all the messages for everyone. None if some rank never came."""
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in self._members]
        verdict = f"{self._round}/verdict"
        self._store.set(keys[self._members.index(dist.get_rank())], mine)  # type: ignore[arg-type]
        try:
            if dist.get_rank() == self._members[0]:
                self._store.wait(keys, TIMEOUT)
                self._store.set(verdict, judge(self._store.multi_get(keys)))  # type: ignore[arg-type]
                for key in (*keys, f"{self._round - 1}/verdict"):
                    self._store.delete_key(key)
            self._store.wait([verdict], TIMEOUT)
        except RuntimeError:  # Each kind of store has its own for a timeout.
            return None
        return self._store.get(verdict)


def _merge_if_alike(messages: list[bytes]) -> bytes:
    """Empty if the ranks are not at the same step with the same gradients."""
    places, _, parts = zip(*(message.partition(b"|") for message in messages), strict=True)
    everyone = [Evidence.from_bytes(part) for part in parts]
    first = everyone[0]
    alike = len(set(places)) == 1 and all(
        (each.max_abs, each.first_tensor) == (first.max_abs, first.first_tensor)
        and math.isclose(each.norm, first.norm, rel_tol=1e-4)
        for each in everyone
    )
    return Evidence.merge(everyone, False).to_bytes() if alike else b""


class Ranks:
    def __init__(
        self, session: Session, group: "dist.ProcessGroup | Literal[False] | None", sharded: bool
    ) -> None:
        self._session = session
        self.alone = group is False
        self.sharded = sharded
        self.joining = False  # Some ranks may have run out of inputs, and cannot be asked.
        self._group = group or None
        self._meeting: Meeting | None = None
        self._matched = False  # The ranks have been seen to hold the same gradients.
        session.speaks = session.speaks or self.alone

    @property
    def active(self) -> bool:
        return (
            not self.alone
            and dist.is_available()
            and dist.is_initialized()
            and dist.get_world_size(self._group) > 1
        )

    def group_for(self, mesh: Any) -> Any:
        if self._group is None and mesh is not None and mesh.size() < dist.get_world_size():
            return mesh.get_group() if mesh.ndim == 1 else None
        return self._group

    def merge_shards(self, evidence: Evidence, mesh: Any, device: torch.device) -> Evidence:
        group = self.group_for(mesh)
        self._session.speaks = dist.get_rank(group) == 0
        return Evidence.merge(gather(evidence, group, mesh.device_type if mesh else device), True)

    def merge_replicas(self, evidence: Evidence, optimizer: int) -> Evidence:
        """Replicas agree on the gradients. Their losses differ, which matters only on a skip."""
        scaler = self._session.scaler
        if self.joining or (self._matched and not scaler.would_skip(optimizer, evidence)):
            return evidence
        evidence.loss_excused = scaler.loss_excused
        return self._meet(f"check {optimizer}", evidence)

    def confirm_scale(self) -> None:
        """Replicas that disagreed on the scale would unscale one gradient differently."""
        if self._matched and not self.joining and self.active:
            self._meet("update", Evidence())

    def _meet(self, occasion: str, evidence: Evidence) -> Evidence:
        scaler = self._session.scaler
        self._meeting = self._meeting or Meeting(self._group)
        evidence.set_rank(dist.get_rank())
        place = f"{occasion} {scaler.steps} {scaler.scale}|".encode()
        merged = self._meeting.settle(place + evidence.to_bytes(), _merge_if_alike)
        if merged:
            # Until a step is finite, separate models may well look alike.
            self._matched |= evidence.max_abs > 0 and evidence.first_tensor is None
            self._session.speaks = dist.get_rank(self._group) == 0
            return Evidence.from_bytes(merged)
        problem = (
            f"some rank did not reach this step within {TIMEOUT.total_seconds():g} seconds"
            if merged is None
            else "the ranks differ in their gradients, step or scale"
        )
        if self._matched:
            raise RuntimeError(f"scalekeeper, at step {scaler.steps + 1}: {problem}. {ADVICE}")
        if self._session.speaks or merged is None:
            logger.warning("%s, so each has a scaler of its own. %s", problem, ADVICE)
        self.alone = self._session.speaks = True
        return evidence
