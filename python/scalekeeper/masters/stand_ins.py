"""An fp32 copy that takes the place of an fp16 gradient, so that it can be unscaled and read.

A CUDA graph goes on writing to the fp16 tensor that it captured. So the copy keeps its original,
which comes back for the next step unless something else has taken the copy's place or added to it.
"""

from dataclasses import dataclass

import torch

KEY = "_scalekeeper_original"


@dataclass
class Original:
    gradient: torch.Tensor
    versions: tuple[int, int] | None = None  # Its own and the copy's, once the copy has been used.


def make_stand_in(half: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    assert half.grad is not None
    copy = torch.empty_like(like).copy_(half.grad)
    vars(copy)[KEY] = Original(half.grad)
    half.grad = copy
    return copy


def mark_used(gradient: torch.Tensor) -> None:
    if (original := vars(gradient).get(KEY)) is not None and original.versions is None:
        original.versions = original.gradient._version, gradient._version


def use_again(gradient: torch.Tensor) -> None:
    """For a second optimizer that steps by the same gradient."""
    if (original := vars(gradient).get(KEY)) is not None:
        original.versions = None


def forget_original(gradient: torch.Tensor) -> None:
    vars(gradient).pop(KEY, None)


def original_of(gradient: torch.Tensor) -> torch.Tensor:
    original: Original | None = vars(gradient).get(KEY)
    return gradient if original is None else original.gradient


def latest_of(gradient: torch.Tensor, replayed: bool) -> torch.Tensor:
    """The one with this step's values. Replays leave no trace, and writes by hand do."""
    original: Original | None = vars(gradient).get(KEY)
    if original is None or original.versions is None:
        return gradient
    of_original, of_copy = original.versions
    only_copy_written = gradient._version != of_copy and original.gradient._version == of_original
    return gradient if only_copy_written and not replayed else original.gradient
