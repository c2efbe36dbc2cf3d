"""Has compiled models run uncompiled for a while, since a fused kernel hides its operations."""

import contextlib
from collections.abc import Iterator

import torch

_holders: set[int] = set()
_undo = contextlib.ExitStack()


def _patch(owner: object, name: str, value: object) -> None:
    _undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _stop_compiling() -> None:
    from torch._dynamo import eval_frame  # Slow to import.

    if hasattr(torch.compiler, "set_stance"):
        _undo.enter_context(torch.compiler.set_stance("force_eager"))
    else:  # Before PyTorch 2.6.
        name = next(filter(vars(eval_frame).get, ("_maybe_set_eval_frame", "set_eval_frame")))
        original = getattr(eval_frame, name)
        _patch(eval_frame, name, lambda callback: original(None))
    # Otherwise a compiled call restores the dispatch keys as it returns, which would switch off a
    # trace that began inside it.
    if hasattr(eval_frame, "_is_eager_on_nested_compile"):
        _patch(eval_frame, "_is_eager_on_nested_compile", lambda: True)


def hold(holder: object) -> None:
    """Until every holder has called `release`, in any order."""
    if not _holders:
        _undo.close()
        _stop_compiling()
    _holders.add(id(holder))


def release(holder: object) -> None:
    _holders.discard(id(holder))
    if not _holders:
        _undo.close()


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    holder = object()
    try:
        hold(holder)
        yield
    finally:
        release(holder)
