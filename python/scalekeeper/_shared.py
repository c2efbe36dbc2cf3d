"""What the optimizers of one scaler have in common, and where its state is: host or GPU."""

import torch

from ._losses import Losses
from ._ranks import Ranks
from ._resident import Resident
from ._scale import HOST, ScaleTensors, capturing
from ._session import Session


class Shared:
    def __init__(self, session: Session, ranks: Ranks) -> None:
        self.session = session
        self.ranks = ranks
        self.losses = Losses()
        self.names: dict[int, str] = {}
        # The extremes of each DDP bucket, from before its all-reduce.
        self.before_reduction: list[torch.Tensor] = []
        self.home = HOST  # Of the latest loss.
        self._tensors = ScaleTensors(session.scaler.scale)
        self._resident: Resident | None = None

    def on_device(self) -> Resident | None:
        return self._resident if self._resident is not None and self._resident.in_charge else None

    def on_host(self) -> Session:
        """The session, with the state fetched from the GPU if it is there."""
        if (resident := self.on_device()) is not None:
            resident.hand_back()
        return self.session

    def move_to(self, index: int, device: torch.device) -> None:
        resident = self._resident
        if resident is None or (resident.index, resident.config) != (index, self.session.config):
            resident = self._resident = Resident(self.session, self._tensors, index, device)
        resident.take_over()

    def close(self) -> None:
        """Delivers the messages that are still on the GPU."""
        if self.on_device() is not None and not capturing():
            self.on_host()

    def scale_on(self, device: torch.device) -> torch.Tensor:
        self.follow_edit()
        return self._tensors.on(device)

    def follow_edit(self) -> None:
        if (scale := self._tensors.take_edit()) is not None:
            self.set_scale(scale)

    def set_scale(self, scale: float) -> None:
        try:
            self.on_host().scaler.set_scale(scale)
        finally:
            self.publish_scale()
        self.session.log()

    def publish_scale(self) -> None:
        """After anything on the host that may have moved it."""
        self._tensors.set(self.session.scaler.scale)
