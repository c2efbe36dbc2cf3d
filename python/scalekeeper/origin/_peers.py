"""Lets the ranks that train one model tell each other what they found."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .._exchange import Exchange
from .._topology import Topology
from ._origin import Origin

T = TypeVar("T")


def is_alone() -> bool:
    return not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)


def with_rank(origin: Origin) -> Origin:
    return origin if is_alone() else dataclasses.replace(origin, rank=dist.get_rank())


def first_of(origins: Iterable[Origin | None]) -> Origin | None:
    """That of the lowest rank, with the forward pass before the backward pass."""
    found = filter(None, origins)
    return min(found, key=lambda each: (each.phase != "forward", each.rank), default=None)


class Peers:
    """Every method is a collective over the ranks of `exchange`. Without one, a rank is alone."""

    def __init__(self, exchange: Exchange | None) -> None:
        self.groups = [] if exchange is None else exchange.groups
        # PyTorch sends objects from the current GPU.
        on_gpu = exchange is not None and exchange.device.type == "cuda"
        self._gpu = exchange.device if exchange is not None and on_gpu else -1

    @staticmethod
    def of_model(model: nn.Module) -> "Peers":
        topology = Topology(model, None, sharded=False, warns=False)
        return Peers(topology.sharing(list(model.parameters())).exchange)

    def gather(self, value: T) -> list[T]:
        values = [value]
        for group in self.groups:
            lists: list[Any] = [None] * dist.get_world_size(group)
            with torch.cuda.device(self._gpu):
                dist.all_gather_object(lists, values, group)
            values = [each for part in lists for each in part]
        return values

    def agree_on(self, mine: Origin | None) -> Origin | None:
        return first_of(self.gather(mine and with_rank(mine)))
