"""The private names of PyTorch's scaler that trainers and wrappers are known to use."""

from collections import defaultdict
from typing import Any, NoReturn

import torch
from torch.amp.grad_scaler import OptState

from ._base import ScalerBase
from ._gradients import Gradients
from ._native import Stage
from .masters import leaves_of

FoundInf = dict[Any, torch.Tensor]  # By device.


def _refuse(name: str) -> NoReturn:
    raise RuntimeError(
        f"scalekeeper's GradScaler has no use for {name}, so it cannot be called or overridden. "
        "For fp16 gradients, call scalekeeper.use_master_weights(optimizer, model) instead."
    )


class PrivateNames(ScalerBase, torch.amp.GradScaler):
    def _get_scale_async(self) -> torch.Tensor:
        self._leftovers.scale_was_read = True
        return self._scale_on(self._loss_device)

    def _scale_on(self, device: torch.device) -> torch.Tensor:
        if (edited := self._scales.take_edit()) is not None:
            self._set_scale(edited)
        return self._scales.on(device)

    _scale = property(_get_scale_async, lambda self, scale: self._set_scale(scale))

    def _lazy_init_scale_growth_tracker(self, dev: torch.device) -> None:
        pass

    def _get_growth_tracker(self) -> int:
        return self._engine.clean_steps

    @property
    def _growth_tracker(self) -> torch.Tensor:  # type: ignore[override]
        return torch.tensor(self._engine.clean_steps, dtype=torch.int32, device=self._loss_device)

    def _found_inf_per_device(self, optimizer: torch.optim.Optimizer) -> FoundInf:
        found: FoundInf = self._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
        return found

    def _check_inf_per_device(self, optimizer: torch.optim.Optimizer) -> FoundInf:
        """Whether this rank's gradients are finite now. It decides nothing."""
        leaves = leaves_of(optimizer)
        found = Gradients().census_of([leaf.grad for leaf in leaves]).offenders > 0
        return {leaves[0].device: torch.tensor(float(found), device=leaves[0].device)}

    @property
    def _per_optimizer_states(self) -> dict[int, dict[str, Any]]:  # type: ignore[override]
        states: dict[int, dict[str, Any]]
        states = defaultdict(lambda: {"stage": OptState.READY, "found_inf_per_device": {}})
        for optimizer, tracked in self._optimizers.items():
            if self._engine.checked(tracked.number):
                stepped = self._engine.stage(tracked.number) is Stage.stepped
                found = tracked.found_inf()
                states[id(optimizer)] = {
                    "stage": OptState.STEPPED if stepped else OptState.UNSCALED,
                    "found_inf_per_device": {found.device: found},
                }
        return states

    def _unscale_grads_(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("_unscale_grads_")

    def _maybe_opt_step(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("_maybe_opt_step")

    def _refuse_overrides(self) -> None:
        kind, own = type(self), self.__dict__
        if kind._unscale_grads_ is not _UNSCALE_GRADS or "_unscale_grads_" in own:
            _refuse("_unscale_grads_")
        if kind._maybe_opt_step is not _MAYBE_OPT_STEP or "_maybe_opt_step" in own:
            _refuse("_maybe_opt_step")


_UNSCALE_GRADS, _MAYBE_OPT_STEP = PrivateNames._unscale_grads_, PrivateNames._maybe_opt_step
