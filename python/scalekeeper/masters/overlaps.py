"""Parameters that share memory, as tied weights do after `load_state_dict(assign=True)`.

Each is stepped in turn, and the steps add up only if their masters share memory in the same way.
"""

from collections.abc import Iterator

import torch

Pair = tuple[torch.Tensor, torch.Tensor]  # A parameter and its master.


def _span(tensor: torch.Tensor) -> int:
    """The values from its first to its last, with any gaps."""
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _neighbours(pairs: list[Pair]) -> Iterator[tuple[list[Pair], int]]:
    """Several whose spans overlap, in the order of their addresses, and their joint span."""
    group: list[Pair] = []
    end = 0
    for pair in [*sorted(pairs, key=lambda pair: pair[0].data_ptr()), None]:
        if pair is None or pair[0].data_ptr() >= end:
            if len(group) > 1:
                yield group, (end - group[0][0].data_ptr()) // 2
            group = []
        if pair is not None:
            group.append(pair)
            end = max(end, pair[0].data_ptr() + 2 * _span(pair[0]))


def _in_place_of(half: torch.Tensor, first: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    return memory.as_strided(half.shape, half.stride(), (half.data_ptr() - first.data_ptr()) // 2)


def share_memory(pairs: list[Pair]) -> list[torch.Tensor]:
    """Moves the masters of parameters that have values in common, and returns them."""
    moved = []
    pairs = [(h, m) for h, m in pairs if h.dtype is torch.float16 and h.numel() and not h.is_meta]
    for group, span in _neighbours(pairs):
        first = group[0][0]
        users = torch.zeros(span, dtype=torch.int16, device=first.device)
        for half, _ in group:
            _in_place_of(half, first, users).add_(1)
        if users.max() == 1:  # They lie in each other's gaps.
            continue
        memory = torch.zeros(span, dtype=torch.float32, device=first.device)
        for half, master in group:
            master.data = _in_place_of(half, first, memory).copy_(master.detach())
            moved.append(master)
    return moved
