"""Keeps the scaler on the GPU while fused optimizers let a step run without the host."""

import torch

from . import _gradients, _native
from ._scale import ScaleTensors
from ._session import Session


class Resident:
    """The state moves between the host and the device as a checkpoint."""

    def __init__(
        self, session: Session, scales: ScaleTensors, index: int, device: torch.device
    ) -> None:
        self._scales = scales
        self._session = session
        self.index = index
        self.device = device
        self.config = session.config
        self.in_charge = False
        self.scale = scales.on(device)
        with _gradients.stream_of(index) as stream:
            self._native = _native.Resident(session.config, stream)

    def take_over(self) -> None:
        with _gradients.stream_of(self.index) as stream:
            self._native.restore(self._session.scaler.checkpoint(), stream)
        self.in_charge = True

    def hand_back(self) -> None:
        self.fetch_last_step()
        with _gradients.stream_of(self.index) as stream:
            self._session.scaler.restore(self._native.checkpoint(stream))
        self._scales.set(self._session.scaler.scale)
        self._session.log(self._native.take_reports())
        self.in_charge = False

    def fetch_last_step(self) -> None:
        with _gradients.stream_of(self.index) as stream:
            if (decision := self._native.last_decision(stream)) is not None:
                self._session.remember(decision)

    def check(
        self, optimizer: int, loss: torch.Tensor | None, gradients: _native.Gradients, writes: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns `found_inf` and `grad_scale`, as a fused optimizer takes them."""
        found_inf, grad_scale = torch.empty_like(self.scale), torch.empty_like(self.scale)
        address = 0 if loss is None else loss.data_ptr()
        outputs = found_inf.data_ptr(), grad_scale.data_ptr()
        with _gradients.stream_of(self.index) as stream:
            self._native.check(optimizer, address, gradients, writes, *outputs, stream)
        return found_inf, grad_scale

    def update(self) -> None:
        try:
            with _gradients.stream_of(self.index) as stream:
                self._native.update(self.scale.data_ptr(), stream)
        except _native.Failed as failure:
            self.hand_back()
            raise self._session.failure(failure) from None
        self._scales.spread_from(self.device)
        self._session.log(self._native.take_reports())
