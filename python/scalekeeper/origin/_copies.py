"""Saved copies of running statistics."""

from typing import Any

import torch

ByKey = dict[Any, torch.Tensor]


class Group:
    """Buffers of one type and device, with flat copies, so that a few kernels serve them all."""

    def __init__(self, members: ByKey, earlier: ByKey) -> None:
        """Saved values from `earlier` still hold, as another buffer may change size in mid-step."""
        self.follow(members)
        buffers = self.buffers
        sizes = [each.numel() for each in buffers]
        self.saved, self.current = (buffers[0].new_empty(sum(sizes)) for _ in range(2))
        # The values that were ever spoiled unknown to the loss. The host hears of them in time.
        self.lost = torch.zeros_like(self.saved, dtype=torch.bool)
        self.any_lost = torch.zeros(
            (), dtype=torch.bool, device="cpu", pin_memory=self.lost.is_cuda
        )
        self.saved_parts, self.current_parts, self.lost_parts = (
            [part.view(each.shape) for part, each in zip(flat.split(sizes), buffers, strict=True)]
            for flat in (self.saved, self.current, self.lost)
        )
        self.save()
        for key, part in self.by_key().items():
            saved = earlier.get(key)
            if saved is not None and (saved.shape, saved.dtype) == (part.shape, part.dtype):
                part.copy_(saved)

    def follow(self, members: ByKey) -> None:
        self._keys, self.buffers = list(members), list(members.values())

    def by_key(self) -> ByKey:
        return dict(zip(self._keys, self.saved_parts, strict=True))

    def save(self) -> None:
        torch._foreach_copy_(self.saved_parts, self.buffers)

    def read(self) -> torch.Tensor | None:
        """Takes the current values, and tells which have ceased to be finite, if any can."""
        torch._foreach_copy_(self.current_parts, self.buffers)
        if not self.current.is_floating_point():
            return None
        # An observer's minimum starts at Inf, and a NaN spoils that too.
        return (self.saved.isfinite() > self.current.isfinite()) | (
            self.current.isnan() > self.saved.isnan()
        )

    def save_finite(self) -> None:
        spoiled = self.read()
        self.saved.copy_(
            self.current if spoiled is None else self.saved.where(spoiled, self.current)
        )

    def mend(self, spoiled: torch.Tensor) -> None:
        """A value that overflowed fp16 gets the largest there is, and any other its saved one."""
        mended = self.saved
        if self.current.dtype is torch.float16:
            mended = torch.where(self.current.isinf(), self.current.nan_to_num(), self.saved)
        torch.where(spoiled, mended, self.current, out=self.current)

    def note_lost(self, spoiled: torch.Tensor, bad_loss: torch.Tensor | None) -> None:
        self.lost |= spoiled if bad_loss is None else spoiled > bad_loss.to(spoiled.device)
        self.any_lost.copy_(self.lost.any(), non_blocking=self.lost.is_cuda)
