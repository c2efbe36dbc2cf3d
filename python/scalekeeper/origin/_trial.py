"""Runs a model under the tracer, and leaves no mark on it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from ._eager import uncompiled
from ._modules import sharded_modules
from ._state import buffers_kept, random_state_kept
from ._tracer import Tracer

_under_way: list[object] = []


def in_trial() -> bool:
    return bool(_under_way)


@contextlib.contextmanager
def trial(model: nn.Module, may_communicate: bool = True) -> Iterator[Tracer]:
    """The caller starts and stops the tracer."""
    with contextlib.ExitStack() as undo:
        undo.callback(_under_way.clear)
        _under_way.append(model)
        for kept in (uncompiled(), random_state_kept(), buffers_kept(model), torch.enable_grad()):
            undo.enter_context(kept)
        # A forward pass with no backward pass leaves them gathered, and so stale after a step.
        for module in sharded_modules(model):
            undo.callback(module.reshard)
        # Autocast's cached casts of the weights would be neither traced nor taken back.
        torch.clear_autocast_cache()
        undo.callback(torch.clear_autocast_cache)
        tracer = Tracer(model, on_trial=True, may_communicate=may_communicate)
        undo.callback(tracer.undo_writes)
        undo.callback(tracer.stop)
        yield tracer


class Graph(NamedTuple):
    leaves: list[torch.Tensor]
    reentrant: bool  # Then it hides some leaves, and `autograd.grad` is refused.


def graph_of(outputs: Iterable[torch.Tensor]) -> Graph:
    pending = [output.grad_fn for output in outputs]
    nodes = {}
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes[node] = node.name()
            pending += [each for each, _ in node.next_functions]
    return Graph(
        [node.variable for node in nodes if hasattr(node, "variable")],
        any("CheckpointFunction" in name for name in nodes.values()),
    )
