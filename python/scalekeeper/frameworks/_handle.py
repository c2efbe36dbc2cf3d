"""What `attach` returns, for a framework that has yet to build its model or its engine."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch

from .._reporting import StepResult
from ._clipping import unscale
from ._scaler import AttachedScaler, settings_of

MARK = "_scalekeeper_handle"


class Handle:
    """On a GPU, each reading waits for it."""

    def __init__(self, device: torch.device, stock: Any, options: dict[str, Any]) -> None:
        """`stock` is the scaler that the framework has under fp16, and otherwise None."""
        self._options = options
        self._scaler = AttachedScaler(device, settings_of(stock) | options, stock is not None)
        self._plugin: Any = None  # Under DeepSpeed, this does the scaler's work.
        self._logged_steps = 0.0

    @property
    def state(self) -> str:
        """One of warmup, searching, stable and failed."""
        return self._source.state

    @property
    def last_step(self) -> StepResult:
        return self._source.last_step

    @property
    def fp32_modules(self) -> list[str]:
        """The names of the modules that `rescue=True` has moved to fp32."""
        return self._source.fp32_modules

    def metrics(self) -> dict[str, float]:
        return self._source.metrics()

    def get_scale(self) -> float:
        return self._source.get_scale()

    def reset(self) -> None:
        """This is the way out of `failed`."""
        self._source.reset()

    def synchronize(self) -> None:
        """Raises a `TrainingFailed` that is still on its way from the GPU."""
        if self._scaler._engine.gpu is not None:
            self._scaler.synchronize()

    def unscale_(self, optimizer: Any) -> None:
        """Checks the optimizer's gradients now, and leaves their true values in `.grad`."""
        self._require_scaler("unscale_")
        while optimizer not in self._scaler.optimizers and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        unscale(self._scaler, [optimizer])

    def state_dict(self) -> dict[str, Any]:
        """For checkpoints of your own. The framework's have it already."""
        self._require_scaler("state_dict")
        return self._scaler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._require_scaler("load_state_dict")
        self._scaler.load_state_dict(state_dict)

    # For the frameworks' modules.

    @property
    def _source(self) -> AttachedScaler:
        return self._scaler if self._plugin is None else self._plugin

    def _require_scaler(self, method: str) -> None:
        if self._plugin is not None:
            raise RuntimeError(f"{method}() is not for DeepSpeed, whose engine does that itself")

    def _claim(self, target: Any) -> bool:
        """Returns False if the target is to stay as it is."""
        if not self._scaler.is_enabled():
            return False
        if hasattr(target, MARK):
            raise RuntimeError(f"scalekeeper is already attached to this {type(target).__name__}")
        setattr(target, MARK, self)
        return True

    def _serve_engine(self, engine: Any) -> None:
        """One that DeepSpeed has built only for inference is left alone."""
        if getattr(engine, "basic_optimizer", None) is not None:
            deepspeed = importlib.import_module(".deepspeed", __package__)
            self._plugin = deepspeed.attach(engine, **self._options)

    def _expect_loss(self, divisor: float) -> None:
        """The coming loss has been divided by this, for gradient accumulation."""
        self._source._engine.loss_divisor = divisor
        if self._plugin is None:
            self._scaler.before_backward()

    def _with_metrics(self, logs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Adds ours to the first entry that is logged after a step."""
        if self._plugin is None and not self._scaler.has_new_step:
            return logs
        self._scaler.has_new_step = False
        metrics = self.metrics()
        steps, earlier = metrics["scalekeeper/steps"], self._logged_steps
        self._logged_steps = steps
        return logs if self._plugin is not None and steps == earlier else {**metrics, **logs}
