"""What the parts of GradScaler share."""

from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from . import _powersgd
from ._engine import Readings
from ._leftovers import Leftovers
from ._optimizer import TrackedOptimizer
from ._scale import ScaleTensors
from ._topology import Topology


class ScalerBase(Readings):
    _enabled: bool
    _settings: dict[str, Any]
    _scales: ScaleTensors
    _leftovers: Leftovers
    _topology: Topology
    _optimizers: MutableMapping[torch.optim.Optimizer, TrackedOptimizer]
    _loss_device: torch.device
    _ddp_modules: list[Any]

    def _set_scale(self, scale: float | torch.Tensor | None) -> None:
        if scale is not None and self._enabled:
            self._move_scale(self._engine.set_scale, float(scale))

    def _move_scale(self, call: Callable[..., None], *arguments: Any) -> None:
        """Makes a call that may move the scale, and brings everything that carries it along."""
        self._leftovers.hold()
        compressors = self._ddp_modules and _powersgd.states_of(self._ddp_modules)
        before = self._engine.scale if compressors else 1  # Those hooks wait for the GPU anyway.
        try:
            self._engine.raising(call, *arguments)
        finally:
            if self._leftovers.held.behind:
                self._leftovers.held.catch_up()
            for state in compressors:
                _powersgd.follow_scale(state, self._engine.scale / before)
            self._scales.refresh()
            self._engine.report()
