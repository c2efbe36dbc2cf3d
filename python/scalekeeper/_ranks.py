"""Makes the ranks of a job take the same decisions."""

import enum
import itertools
import json
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist

from . import _meeting
from ._gradients import Fingerprints
from ._native import Evidence
from ._session import Session, logger

ADVICE = (
    "Pass process_group=False to GradScaler if the ranks train separate models, or the "
    "process_group whose ranks share this one. With uneven inputs, use Join([model, scaler])."
)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def gather(evidence: Evidence, group: Any, device: torch.device | str) -> list[Evidence]:
    """Every rank's evidence, in one small collective."""
    mine = torch.frombuffer(bytearray(evidence.to_bytes()), dtype=torch.uint8).to(device)
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, mine, group)
    return [Evidence.from_bytes(bytes(row)) for row in torch.stack(everyone).tolist()]


class Likeness(enum.Enum):
    """How an optimizer's gradients compare across the ranks."""

    UNKNOWN = b"?"  # Until a step is finite, separate models may well look alike.
    SAME = b"="
    PARTLY = b"~"  # Such as DDP's replicas, with a parameter outside DDP.
    SEPARATE = b"x"


def _compare(ranks: list[Fingerprints]) -> Likeness:
    shared = [any(row) and all(each == row[0] for each in row) for row in zip(*ranks, strict=False)]
    if not any(any(prints) for prints in ranks):
        return Likeness.UNKNOWN
    if all(prints == ranks[0] for prints in ranks):
        return Likeness.SAME
    return Likeness.PARTLY if any(shared) else Likeness.SEPARATE


def _judge(messages: list[bytes]) -> bytes:
    """The likeness and the merged evidence. Empty if the ranks are not at the same step."""
    places, prints, parts = zip(*(message.split(b"|", 2) for message in messages), strict=True)
    if len(set(places)) > 1:
        return b""
    merged = Evidence.merge([Evidence.from_bytes(part) for part in parts], False)
    finite = merged.first_tensor is None
    likeness = _compare([json.loads(each) for each in prints]) if finite else Likeness.UNKNOWN
    return likeness.value + merged.to_bytes()


class Ranks:
    def __init__(
        self, session: Session, group: "dist.ProcessGroup | Literal[False] | None", sharded: bool
    ) -> None:
        self._session = session
        self.alone = group is False
        self.sharded = sharded and not self.alone
        self.joining = False  # Some ranks may have run out of inputs, and cannot be asked.
        self.group = group or None
        self._meeting: _meeting.Meeting | None = None
        self.serials = itertools.count()
        self._likeness: dict[int, Likeness] = {}
        session.speaks = session.speaks or self.alone

    def merge_shards(self, evidence: Evidence, groups: list[Any], device: torch.device) -> Evidence:
        for group in groups:
            evidence = Evidence.merge(gather(evidence, group, device), True)
        if self.alone or not self._likeness:
            self._session.speaks = all(dist.get_rank(group) == 0 for group in groups)
        return evidence

    def merge_replicas(
        self,
        evidence: Evidence,
        optimizer: int,
        serial: int,
        fingerprints: Callable[[], Fingerprints],
    ) -> Evidence:
        """Replicas agree on the gradients. Their losses differ, which matters only on a skip.

        An optimizer's number may be reused, sooner on one rank than another. Its serial is not.
        """
        scaler = self._session.scaler
        if self.alone or self.joining:
            return evidence
        known = self._likeness.setdefault(serial, Likeness.UNKNOWN)
        if known is Likeness.SAME and not scaler.would_skip(optimizer, evidence):
            return evidence
        evidence.loss_excused = scaler.loss_excused
        prints = fingerprints() if known is Likeness.UNKNOWN else []
        likeness, merged = self._meet(f"check {serial}", evidence, prints)
        if known is Likeness.UNKNOWN:
            self._likeness[serial] = likeness
        if self._likeness[serial] is Likeness.SEPARATE:
            merged.norm = evidence.norm
        return merged

    def end_step(self, scale_changed: bool) -> None:
        if self.alone or self.joining:
            return
        seen = set(self._likeness.values())
        if seen == {Likeness.SEPARATE}:
            self._part("the ranks differ in their gradients")
        elif scale_changed and Likeness.SAME in seen:
            # Replicas that disagreed on the scale would unscale one gradient differently.
            self._meet("update", Evidence(), [])

    def _meet(
        self, occasion: str, evidence: Evidence, prints: Fingerprints
    ) -> tuple[Likeness, Evidence]:
        scaler = self._session.scaler
        self._meeting = self._meeting or _meeting.Meeting(self.group)
        head = f"{occasion} {scaler.steps} {scaler.scale}|{json.dumps(prints)}|"
        verdict = self._meeting.settle(head.encode() + evidence.to_bytes(), _judge)
        if verdict:
            self._session.speaks = dist.get_rank(self.group) == 0
            return Likeness(verdict[:1]), Evidence.from_bytes(verdict[1:])
        problem = "the ranks differ in their step or scale"
        if verdict is None:
            waited = _meeting.TIMEOUT.total_seconds()
            problem = f"some rank did not reach this step within {waited:g} seconds"
        if {Likeness.SAME, Likeness.PARTLY} & set(self._likeness.values()):
            raise RuntimeError(f"scalekeeper, at step {scaler.steps + 1}: {problem}. {ADVICE}")
        self._session.speaks = self._session.speaks or verdict is None
        self._part(problem)
        return Likeness.SEPARATE, evidence

    def _part(self, problem: str) -> None:
        if self._session.speaks:
            logger.warning("%s, so each has a scaler of its own. %s", problem, ADVICE)
        self.alone = self._session.speaks = True
