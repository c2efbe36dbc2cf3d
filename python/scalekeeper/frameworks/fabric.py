"""Lightning Fabric, from `lightning.fabric` or `lightning_fabric`."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..masters import leaves_of
from ._clipping import unscale
from ._handle import Handle
from ._strategies import CHECKPOINT_KEY, StrategyHandle, forward_zero_grad
from ._wrap import Method, base_named, wrap


def attach(fabric: Any, **options: Any) -> Handle:
    return FabricHandle(fabric, options)


def _has_optimizer(state: Any) -> bool:
    return isinstance(state, dict) and any(isinstance(each, Optimizer) for each in state.values())


class FabricHandle(StrategyHandle):
    def __init__(self, fabric: Any, options: dict[str, Any]) -> None:
        strategy, precision = fabric.strategy, fabric.strategy.precision
        super().__init__(strategy, precision, options)
        self._fabric = fabric
        self._models: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []
        self._scaler.adds_losses = True  # Its user divides them, to accumulate gradients.
        if fabric._models_setup:
            raise RuntimeError(
                "this Fabric has already set up a model, and keeps no reference to it; call "
                "scalekeeper.attach before setup()"
            )
        if not self._claim(fabric):
            return
        wrap(
            fabric,
            setup=self._setup,
            setup_module=self._setup,
            setup_optimizers=self._setup,
            log_dict=self._log_dict,
        )
        if not self._is_deepspeed:
            wrap(fabric, save=self._save, load=self._load)
            wrap(
                strategy, clip_gradients_norm=self._clip_norm, clip_gradients_value=self._clip_value
            )
            wrap(
                precision,
                backward=self._backward,
                optimizer_step=self._optimizer_step,
                unscale_gradients=self._unscale,
            )

    def _setup(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        for each in result if isinstance(result, tuple) else [result]:
            if base_named(each, "_FabricModule"):
                self._models.append(each._forward_module)
            elif base_named(each, "_FabricOptimizer"):
                self._optimizers.append(each.optimizer)
                forward_zero_grad(each)
        if self._is_deepspeed:
            for engine in self._models:
                self._serve_engine(engine)
        else:
            self._scaler.serve(self._models, self._optimizers)
        return result

    # The step.

    def _backward(self, stock: Method, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        self._expect_loss(1)
        with self._scaler.backward_pass():
            stock(self._scaled(tensor), *args, **kwargs)

    def _unscale(self, _: Method, optimizer: Optimizer) -> None:
        self.unscale_(optimizer)

    def _clip_norm(
        self,
        _: Method,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2,
        error_if_nonfinite: bool = True,
    ) -> torch.Tensor:
        """A norm that is not finite is no error, since that step will be skipped."""
        return self._clip_by_norm(optimizer, max_norm, norm_type)

    def _clip_value(
        self, _: Method, module: nn.Module, optimizer: Optimizer, clip_val: float
    ) -> None:
        unscale(self._scaler, [optimizer])
        torch.nn.utils.clip_grad_value_(leaves_of(optimizer), clip_val)

    def _optimizer_step(self, _: Method, optimizer: Optimizer, **kwargs: Any) -> Any:
        output = self._scaler.step(optimizer, **kwargs)
        self._scaler.update()
        return output

    def _log_dict(self, stock: Method, metrics: Any, *args: Any, **kwargs: Any) -> None:
        stock(self._with_metrics(metrics) if self._fabric.loggers else metrics, *args, **kwargs)

    # Checkpoints. Ours goes wherever an optimizer's does.

    def _save(self, stock: Method, path: Any, state: Any, *args: Any, **kwargs: Any) -> None:
        if _has_optimizer(state):
            self.synchronize()
            state = {CHECKPOINT_KEY: self.state_dict(), **state}
        stock(path, state, *args, **kwargs)

    def _load(self, stock: Method, path: Any, state: Any = None, *args: Any, **kwargs: Any) -> Any:
        remainder = stock(path, state, *args, **kwargs)
        if _has_optimizer(state):
            self.load_state_dict(remainder.pop(CHECKPOINT_KEY, {}))
        return remainder
