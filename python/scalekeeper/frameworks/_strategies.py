"""What Lightning's Trainer and Fabric have in common: a strategy with a precision plugin."""

import functools
from typing import Any

import torch
from torch.optim import Optimizer

from ..masters import leaves_of
from ._clipping import clip_by_norm
from ._handle import Handle
from ._wrap import base_named

CHECKPOINT_KEY = "scalekeeper"
PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


def forward_zero_grad(wrapper: Any) -> None:
    """Lightning's wrappers inherit `zero_grad`, which would clear only the masters' gradients."""
    wrapper.zero_grad = functools.partial(_zero_grad, wrapper.optimizer)


def _zero_grad(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    optimizer.zero_grad(*args, **kwargs)


class StrategyHandle(Handle):
    def __init__(self, strategy: Any, precision: Any, options: dict[str, Any]) -> None:
        if base_named(precision, "XLAPrecision"):
            raise ValueError("scalekeeper cannot serve Lightning under XLA")
        if type(precision).optimizer_step.__module__.partition(".")[0] not in PACKAGES:
            raise ValueError(
                f"{type(precision).__name__} has its own optimizer_step, which scalekeeper would "
                "have to replace; use one of Lightning's precision plugins"
            )
        # The root device is not known before the ranks are launched.
        is_cuda = base_named(strategy.accelerator, "CUDAAccelerator") is not None
        stock = getattr(precision, "scaler", None)
        super().__init__(torch.device("cuda" if is_cuda else "cpu"), stock, options)
        self._strategy, self._precision = strategy, precision
        self._is_deepspeed = base_named(strategy, "DeepSpeedStrategy") is not None

    def _claim(self, target: Any) -> bool:
        claimed = super()._claim(target)
        if claimed and self._scaler.framework_scales:
            self._precision.scaler = self._scaler
        return claimed

    def _scaled(self, loss: torch.Tensor) -> torch.Tensor:
        """Unless the precision plugin, or DeepSpeed, is about to do that."""
        is_theirs = self._scaler.framework_scales or self._is_deepspeed
        return loss if is_theirs else self._scaler.scale(loss)

    def _clip_by_norm(
        self, optimizer: Optimizer, max_norm: float, norm_type: float = 2, must_write: bool = True
    ) -> torch.Tensor:
        roots = self._scaler.fsdp_modules
        return clip_by_norm(
            self._scaler,
            [optimizer],
            leaves_of(optimizer),
            max_norm,
            norm_type,
            must_write=must_write,
            clip_shards=(lambda: roots[0].clip_grad_norm_(max_norm, norm_type)) if roots else None,
        )
