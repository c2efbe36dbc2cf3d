"""Remembers the losses that were scaled, without waiting for their device."""

import torch

from ._native import Evidence

KEPT = 1024


class Losses:
    """An optimizer's check sees the losses since the last check, or else those that that saw."""

    def __init__(self) -> None:
        self._tensors: list[torch.Tensor] = []
        self._seen = False

    def watch(self, loss: torch.Tensor) -> None:
        if loss.numel() != 1 or not loss.is_floating_point():
            return
        if self._seen:
            self.clear()
        elif len(self._tensors) == KEPT:
            self._tensors = [self._mean(loss.device)]
        loss = loss.detach()
        self._tensors.append(getattr(loss, "_local_tensor", loss))

    def clear(self) -> None:
        self._tensors = []
        self._seen = False

    def add_to(self, evidence: Evidence) -> None:
        self._seen = True
        if len(self._tensors) > 4:  # One wait in place of many.
            self._tensors = [self._mean(self._tensors[0].device)]
        for loss in self._tensors:
            evidence.add_loss(loss.item())

    def on(self, device: torch.device) -> torch.Tensor | None:
        """One fp32 value, which is finite if all the losses are."""
        self._seen = True
        if len(self._tensors) == 1:
            return self._tensors[0].to(device, torch.float32)
        return self._mean(device) if self._tensors else None

    def _mean(self, device: torch.device) -> torch.Tensor:
        losses = [loss.to(device, torch.float32).reshape(()) for loss in self._tensors]
        return (torch.stack(losses) / len(losses)).sum()
