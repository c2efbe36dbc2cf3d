"""The private names of PyTorch's scaler that trainers and wrappers are known to use."""

from collections.abc import MutableMapping
from typing import Any

import torch

from ._shared import Shared
from ._stepper import Stepper

FoundInf = dict[Any, torch.Tensor]  # By device.


class PrivateNames(torch.amp.GradScaler):
    _shared: Shared
    _steppers: MutableMapping[torch.optim.Optimizer, Stepper]

    def _stepper(self, optimizer: torch.optim.Optimizer) -> Stepper:
        raise NotImplementedError

    def _get_scale_async(self) -> torch.Tensor:
        return self._shared.scale_on(self._shared.home)

    def _set_scale(self, scale: float | torch.Tensor | None) -> None:
        if scale is not None and self._enabled:
            self._shared.set_scale(float(scale))

    _scale = property(_get_scale_async, _set_scale)

    def _lazy_init_scale_growth_tracker(self, dev: torch.device) -> None:
        pass

    def _get_growth_tracker(self) -> int:
        return self._shared.on_host().scaler.clean_steps

    @property
    def _growth_tracker(self) -> torch.Tensor:  # type: ignore[override]
        return torch.tensor(self._get_growth_tracker(), dtype=torch.int32, device=self._shared.home)

    def _found_inf_per_device(self, optimizer: torch.optim.Optimizer) -> FoundInf:
        return self._stepper(optimizer).found_inf(optimizer)

    def _check_inf_per_device(self, optimizer: torch.optim.Optimizer) -> FoundInf:
        return self._stepper(optimizer).probe(optimizer)

    @property
    def _per_optimizer_states(self) -> dict[int, dict[str, Any]]:  # type: ignore[override]
        return _States(
            (id(key), {"stage": each.stage, "found_inf_per_device": each.found_inf(key)})
            for key, each in self._steppers.items()
        )


class _States(dict[int, dict[str, Any]]):
    def __missing__(self, key: int) -> dict[str, Any]:
        return {"stage": torch.amp.grad_scaler.OptState.READY, "found_inf_per_device": {}}
