"""Exchanges small messages between ranks, through the job's store."""

import itertools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

# DDP's ranks leave their backward pass together, so an answer takes moments if it comes at all.
TIMEOUT = timedelta(seconds=30)

_channels = itertools.count()


class Meeting:
    """Unlike a collective, it can time out cleanly, and cannot be mistaken for one of DDP's."""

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
