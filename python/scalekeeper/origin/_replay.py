"""Makes a step's calls of the model again under the tracer, on all its ranks at once."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ._calls import ModelCall
from ._peers import Peers, is_alone, with_rank
from ._state import gradients_kept
from ._taints import Standing, Taint
from ._tracer import Tracer
from ._trial import graph_of, trial


class Outcome(NamedTuple):
    taint: Taint | None = None  # It has an origin.
    completed: bool = True


class Replay:
    def __init__(self, model: nn.Module, calls: list[ModelCall], peers: Peers) -> None:
        self._model, self._calls, self._peers = model, calls, peers
        self._first = True
        in_step = len(set(peers.gather(len(calls)))) == 1
        self._may_communicate = in_step and (bool(peers.groups) or is_alone())

    def run(self) -> list[Outcome]:
        """Every rank's outcome."""
        try:
            outcome = self._run_here()
        except Exception:  # The model's own code may refuse to run twice.
            outcome = Outcome(completed=False)
        return self._peers.gather(outcome)

    def _run_here(self) -> Outcome:
        """Makes every call, even after a fault is found, since other ranks may be making theirs."""
        faulty, communicated, completed = [], False, True
        for call in self._calls:
            with trial(self._model, self._may_communicate) as tracer:
                tracer.note_feeders()
                taint = _blame(call, tracer)
            communicated |= tracer.communicated
            completed &= tracer.error is None
            if taint is None or taint.origin is None:
                continue
            if taint.origin.kind != "input" or call.has_bad_data():
                faulty.append((call, taint._replace(origin=with_rank(taint.origin))))
        if self._first and completed and not communicated:
            self._calls = [call for call, _ in faulty]  # A rescue need not repeat the others.
        self._first = False
        return Outcome(faulty[0][1] if faulty and completed else None, completed)


def _blame(call: ModelCall, tracer: Tracer) -> Taint | None:
    tracer.start()
    outputs = _losses_among(call.repeat())
    tracer.stop()
    forward = tracer.blame(outputs)
    if forward is None or not _is_fault(forward, outputs):
        return _blame_backward(tracer, outputs)
    if tracer.communicated:  # Other ranks may have found nothing yet.
        _blame_backward(tracer, outputs)
    return forward


def _losses_among(result: Any) -> list[torch.Tensor]:
    """The model's own loss if it returns one, and otherwise all that a loss may be made of."""
    loss = result.get("loss") if isinstance(result, dict) else getattr(result, "loss", None)
    if isinstance(loss, torch.Tensor):
        return [loss]
    leaves = tree_leaves(result)
    leaves += [each for leaf in leaves if not torch.is_tensor(leaf) for each in _fields(leaf)]
    return [each for each in leaves if isinstance(each, torch.Tensor) and each.is_floating_point()]


def _fields(value: Any) -> list[Any]:
    return tree_leaves(dict(value) if isinstance(value, dict) else getattr(value, "__dict__", {}))


def _is_fault(taint: Taint, outputs: list[torch.Tensor]) -> bool:
    """A masked logit or the log of a zero probability may be meant."""
    if taint.origin is not None and taint.origin.kind == "overflow":
        return True
    harmful = any(bool((each.isnan() | each.isposinf()).any()) for each in outputs)
    return harmful and taint.standing is not Standing.MASK


def _blame_backward(tracer: Tracer, outputs: list[torch.Tensor]) -> Taint | None:
    """Sends zeros back. They cannot overflow, so only a fault that no scale cures shows.

    `autograd.grad` fires none of the hooks that reduce or accumulate gradients.
    """
    outputs = [each for each in outputs if each.grad_fn is not None]
    graph = graph_of(outputs)
    leaves = [each for each in graph.leaves if isinstance(each, nn.Parameter)]
    if graph.reentrant or not leaves:
        return None
    zeros = [torch.zeros_like(each) for each in outputs]
    with gradients_kept(leaves):  # From the hooks that a parameter may have of its own.
        tracer.start()
        gradients = torch.autograd.grad(outputs, leaves, zeros, allow_unused=True)
        tracer.stop()
    return tracer.blame(gradients)
