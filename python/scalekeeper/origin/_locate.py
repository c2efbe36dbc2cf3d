"""Finds the origin of an Inf or NaN in one forward and backward pass."""

import contextlib
from collections.abc import Callable

import torch
from torch import nn

from .._topology import is_distributed
from ._modules import require_module
from ._origin import Origin
from ._peers import Peers
from ._state import gradients_kept
from ._trial import graph_of, trial


def locate(model: nn.Module, function: Callable[[], torch.Tensor]) -> Origin | None:
    """Runs `function`, which returns the loss, and its backward pass, watching each operation.

    Returns the origin of the Inf or NaN that reached the loss or else the gradients, or None if
    they are finite. Weights, gradients, buffers and random state stay as they were. Under DDP or
    FSDP2 call it on every rank: all return the same origin.
    """
    require_module(model)
    with trial(model) as tracer, contextlib.ExitStack() as undo:
        parameters = set(model.parameters())
        undo.enter_context(gradients_kept(parameters, with_values=is_distributed()))
        tracer.start()
        loss = function()
        tracer.stop()
        if not isinstance(loss, torch.Tensor) or not loss.is_floating_point():
            given = loss.dtype if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise TypeError(f"function returned {given}, but must return the loss as a tensor")
        others = set(graph_of([loss]).leaves) - parameters
        undo.enter_context(gradients_kept(others))
        tracer.start()
        total = loss.sum(dtype=torch.promote_types(loss.dtype, torch.float32))
        if total.requires_grad:
            total.backward()
        tracer.stop()
        trained = parameters | {each for each in others if isinstance(each, nn.Parameter)}
        mine = tracer.blame_step([total], (each.grad for each in trained))
    peers = Peers.of_model(model) if tracer.communicated else Peers(None)
    origin = peers.agree_on(mine)
    if tracer.error is not None:
        raise tracer.error
    return origin
