"""Remembers which origin each Inf and NaN descends from.

Taints belong to storages, which carries them through views and in-place operations.
"""

import enum
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ._origin import Origin
from ._tensors import Faults, faults_in, storage_id

# By the id of a tensor that an operation wrote to: its values from before.
Copies = dict[int, torch.Tensor]


class Standing(enum.IntEnum):
    """Ordered by how much of the blame a taint takes."""

    REMOTE = 0  # It came from another rank.
    MASK = 1  # A -Inf that was given or written on purpose.
    FAULT = 2


class Taint(NamedTuple):
    origin: Origin | None
    standing: Standing
    order: int
    from_data: bool = False  # Made outside the model, from nothing that it computed.
    feeders: tuple[str, ...] = ()  # The modules that made the operation's inputs.


class Taints:
    def __init__(self) -> None:
        # The weak reference keeps the storage's id from being reused.
        self._known: dict[int, tuple[Taint, StorageWeakRef]] = {}

    def of(self, tensor: torch.Tensor) -> Taint | None:
        known = self._known.get(storage_id(tensor))
        return known[0] if known else None

    def mark(self, tensor: torch.Tensor, taint: Taint) -> None:
        """A write to part of a storage does not excuse the rest."""
        known, storage = self.of(tensor), tensor.untyped_storage()
        if known is None or known.standing <= taint.standing or tensor.nbytes >= storage.nbytes():
            self._known[storage_id(tensor)] = taint, StorageWeakRef(storage)

    def worst(self, tensors: list[torch.Tensor], copies: Copies) -> tuple[Taint, Faults] | None:
        """NaN and +Inf come before -Inf, which is often absorbed. Then the earliest comes first."""
        found = []
        for tensor in tensors:
            if (taint := self.of(tensor)) and (faults := faults_in(copies.get(id(tensor), tensor))):
                found.append((taint, faults))
        return min(
            found, key=lambda f: (f[1].only_negative_inf, -f[0].standing, f[0].order), default=None
        )
