"""Saves and restores what running a model changes: random state, buffers and gradients."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator

import torch
from torch import nn


class RandomState:
    """That of PyTorch on the CPU and the current GPU, of Python and of NumPy."""

    def __init__(self) -> None:
        self._cpu = torch.get_rng_state()
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._cuda = None if self._gpu is None else torch.cuda.get_rng_state(self._gpu)
        self._python = random.getstate()
        numpy = sys.modules.get("numpy.random")
        self._numpy = numpy and numpy.get_state(legacy=False)

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        if self._cuda is not None and self._gpu is not None:
            torch.cuda.set_rng_state(self._cuda, self._gpu)
        random.setstate(self._python)
        if self._numpy:
            sys.modules["numpy.random"].set_state(self._numpy)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    state = RandomState()
    try:
        yield
    finally:
        state.restore()


@contextlib.contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """The model works on copies, so that even a graph that saved a buffer sees no change."""
    originals = [(module._buffers, dict(module._buffers)) for module in model.modules()]
    copies = {
        id(buffer): buffer.detach().clone()
        for buffer in model.buffers()
        if not nn.parameter.is_lazy(buffer)
    }
    try:
        for buffers, original in originals:
            buffers.update({key: copies.get(id(each), each) for key, each in original.items()})
        yield
    finally:
        for buffers, original in originals:
            buffers.update(original)


@contextlib.contextmanager
def gradients_kept(leaves: Iterable[torch.Tensor], with_values: bool = False) -> Iterator[None]:
    """The leaves start with no gradients, and get their own back.

    DDP's need to be kept `with_values`: they can be views of buckets that it overwrites.
    """
    saved = [(leaf, leaf.grad) for leaf in leaves]
    shared = [(each, each.clone()) for _, each in saved if with_values and each is not None]
    try:
        for leaf, _ in saved:
            leaf.grad = None
        yield
    finally:
        for each, values in shared:
            each.detach().copy_(values)
        for leaf, gradient in saved:
            leaf.grad = gradient
