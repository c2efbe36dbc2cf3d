"""A GradScaler that is made before its model, precision and optimizers are known."""

import contextlib
import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._devices import never_compiled
from .._grad_scaler import GradScaler
from .._optimizer import Stamp, TrackedOptimizer
from .._settings import GROWTH_DEFAULTS
from ..masters import leaves_of, use_master_weights
from ._clipping import is_unchecked
from ._models import Models, find_unprepared, others_than, trained_among
from ._stray_steps import StraySteps

NEED_MODEL = ("model", "replay", "rescue")
NEED_SCALE = ("init_scale", "min_scale", "max_scale", "hysteresis", *GROWTH_DEFAULTS)
STEP_IN_BACKWARD = ("Lomo", "AdaLomo", "LayerWiseDummyOptimizer")
NOT_SCALED = (
    "the backward pass did not go through the framework, so the loss was not scaled, as fp16 "
    "parameters need. Use accelerator.backward, fabric.backward or manual_backward."
)
CHANGED_WHILE_SCALED = (
    "the gradients were changed while they were still scaled. scalekeeper scales the loss because "
    "the model has fp16 parameters. Clip through the framework (accelerator.clip_grad_norm_, "
    "clip_gradients), call the handle's unscale_(optimizer) first, or pass guard=True to attach."
)


def settings_of(stock: Any) -> dict[str, Any]:
    """What the user has chosen for the scaler that the framework holds."""
    if isinstance(stock, GradScaler):
        return {key: value for key, value in stock._settings.items() if value is not None}
    defaults = {"init_scale": 2.0**16, **GROWTH_DEFAULTS}
    found = {key: getattr(stock, f"_{key}", default) for key, default in defaults.items()}
    return {key: value for key, value in found.items() if value != defaults[key]}


def _computes_in_fp16(models: list[nn.Module], optimizers: list[Optimizer]) -> bool:
    parameters = [leaf for optimizer in optimizers for leaf in leaves_of(optimizer)]
    types = {parameter.dtype for parameter in parameters}
    for module in Models(models).modules():
        types.update(parameter.dtype for parameter in module.parameters(recurse=False))
        if hasattr(type(module), "_get_fsdp_state"):
            types.add(module._get_fsdp_state()._mp_policy.param_dtype)  # type: ignore[operator]
    return torch.float16 in types


def _require_servable(optimizer: Optimizer) -> None:
    name = type(optimizer).__name__
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if name in STEP_IN_BACKWARD:
        raise ValueError(f"{name} steps during the backward pass, so its steps cannot be checked")
    if closure is not None and closure.default is closure.empty:
        raise ValueError(f"{name} computes gradients during its step, so they cannot be checked")


class AttachedScaler(GradScaler):
    """Frameworks keep references to their scaler, so it is set up anew in place."""

    def __init__(self, device: torch.device, options: dict[str, Any], fp16: bool) -> None:
        self._given = {"device": device, **options}
        self.adds_losses = False  # A step's loss is the sum of its losses, and not their mean.
        self._start(fp16)
        self._set_up(None, scales=fp16)

    def _start(self, fp16: bool) -> None:
        self.framework_scales = fp16  # It would have a scaler without us.
        self.has_new_step = False
        self._loss_sum: torch.Tensor | None = None
        self.optimizers: list[Optimizer] = []
        self._models: list[nn.Module] = []  # Those that the optimizers train.
        self._others: list[nn.Module] = []
        self._modules = weakref.WeakSet[nn.Module]()  # Those that the state has been learnt on.
        self._stray_steps = StraySteps(self)
        self._stamps: dict[Optimizer, Stamp] = {}
        self.fsdp_modules: list[Any] = []  # Those of FSDP1, outermost first.

    def _set_up(self, model: nn.Module | None, scales: bool, **facts: Any) -> None:
        options = {"guard": not scales, **facts, **self._given, "model": model}
        left_out = (NEED_MODEL if model is None else ()) + (NEED_SCALE if options["guard"] else ())
        GradScaler.__init__(self, **{k: v for k, v in options.items() if k not in left_out})
        self.fsdp_modules = self._topology._fsdp_modules()

    def _set_up_again(self, model: nn.Module | None, scales: bool, **facts: Any) -> None:
        """The state goes along, unless the model is another one than it was learnt on."""
        modules = set() if model is None else set(model.modules())
        is_same = not (modules and self._modules) or not modules.isdisjoint(self._modules)
        state, earlier = self.state_dict(), self._engine
        earlier.close()
        earlier.model_watch = None
        self._set_up(model, scales, **facts)
        self._modules = weakref.WeakSet(modules or self._modules)
        if is_same and earlier.steps > 0:
            self._stored_fp32_modules = state.get("fp32_modules", [])
            self.load_state_dict(state)

    def serve(self, models: list[nn.Module], optimizers: list[Optimizer], **facts: Any) -> None:
        """Takes up what the framework has prepared so far, which may be the same as before."""
        for optimizer in optimizers:
            _require_servable(optimizer)
        trained = trained_among(models, optimizers)
        if not trained:
            given = self._given.get("model")
            trained = find_unprepared([], optimizers) if given is None else [given]
        is_same = trained == self._models and optimizers == self.optimizers
        if is_same and self._has_scaled:  # Training has begun, and this is for evaluation.
            return
        others = others_than(trained, models, optimizers)
        if is_same and others == self._others:
            return
        is_one = len(trained) <= 1 and not others
        model = next(iter(trained), None) if is_one else Models(trained, others)
        scales = self.framework_scales or _computes_in_fp16(trained, optimizers)
        has_changed = (trained, others, scales) != (self._models, self._others, self._engine.scaled)
        if has_changed or not self.optimizers:
            self._set_up_again(model, scales, **facts)
        self._models, self._others, self.optimizers = trained, others, list(optimizers)
        for optimizer in optimizers:
            self._give_masters(optimizer)

    def _give_masters(self, optimizer: Optimizer) -> None:
        halves = {id(leaf) for leaf in leaves_of(optimizer) if leaf.dtype is torch.float16}
        if not halves:
            return
        if self.fsdp_modules:
            raise ValueError(
                "the parameters are fp16, and FSDP's cannot have master weights; keep them in "
                "fp32, and turn on mixed precision"
            )
        owners = [m for m in self._models if not halves.isdisjoint(map(id, m.parameters()))]
        use_master_weights(optimizer, owners[0] if len(owners) == 1 else Models(owners))

    def release(self, keep_state: bool = True) -> None:
        """Lets go of the models and optimizers, so that their memory can be freed."""
        self._set_up_again(None, self._engine.scaled)
        self._models, self._others, self.optimizers, self._stamps = [], [], [], {}
        if not keep_state:
            self._start(self.framework_scales)
            self._set_up(None, self.framework_scales)

    # The step.

    @never_compiled
    def before_backward(self) -> None:
        if not self.optimizers:
            raise RuntimeError(
                "scalekeeper is attached, but the framework has been given no optimizer, so no "
                "step would be checked; pass yours to prepare() or setup()"
            )
        if not self._models and any(map(self._given.get, NEED_MODEL)):
            raise RuntimeError(
                "replay=True and rescue=True need the model, but the framework has been given "
                "none with the optimizer's parameters; pass it to prepare() or setup()"
            )

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        self._stray_steps.begin_backward()
        try:
            yield
        finally:
            self._stray_steps.end_backward()
        self.after_backward()

    @never_compiled
    def after_backward(self) -> None:
        """Code that expects no scale may clip by its own means, which must not pass unnoticed."""
        if self._engine.scaled and not self.framework_scales:
            for optimizer in self.optimizers:
                first = next((p for p in leaves_of(optimizer) if p.grad is not None), None)
                if first is not None:
                    self._stamps[optimizer] = Stamp(first)

    def _watch_loss(self, loss: torch.Tensor) -> None:
        if not self.adds_losses:
            super()._watch_loss(loss)
            return
        loss = (
            getattr(loss, "_local_tensor", loss).detach().to(torch.float32, copy=True).reshape(())
        )
        self._loss_sum = loss if self._loss_sum is None else loss + self._loss_sum.to(loss.device)

    def _check(
        self, optimizer: Optimizer, tracked: TrackedOptimizer, must_write: bool, **options: Any
    ) -> bool:
        loss, self._loss_sum = self._loss_sum, None
        if loss is not None:
            self._engine.watch(loss)
        is_bypassed = self._engine.scaled and not self.framework_scales and not self._has_scaled
        if is_bypassed and any(leaf.grad is not None for leaf in tracked.leaves):
            raise RuntimeError(NOT_SCALED)
        stamp = self._stamps.pop(optimizer, None)
        if stamp is not None and stamp.changed and not stamp.replaced:
            raise RuntimeError(CHANGED_WHILE_SCALED)
        return super()._check(optimizer, tracked, must_write, **options)

    @never_compiled
    def has_gradients(self, optimizer: Optimizer) -> bool:
        """On any rank. It makes the check, if that is still to come."""
        if not is_unchecked(self, optimizer):
            return True
        return self._check(optimizer, self._optimizers[optimizer], must_write=False)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if any(map(callable, (*args, kwargs.get("closure")))):
            raise RuntimeError(
                "the optimizer was given a closure, whose gradients cannot be checked; run the "
                "backward pass first, and then call step()"
            )
        try:
            StraySteps.by_a_scaler = True
            # Without a scaler, a framework lets an optimizer that has no gradients take its turn.
            if not self.framework_scales and not self.has_gradients(optimizer):
                return optimizer.step(*args, **kwargs)
            return super().step(optimizer, *args, **kwargs)
        finally:
            StraySteps.by_a_scaler = False

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        self.has_new_step = True
        self._stamps.clear()
        if self._engine.in_step or new_scale is not None:  # A stray step has made its own update.
            super().update(new_scale)

    # Checkpoints.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:  # The framework's own scaler may have been disabled.
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        attached = self._given, self.adds_losses, self.framework_scales
        return super().__getstate__() | {"attached": attached}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._given, self.adds_losses, fp16 = state["attached"]
        self._start(fp16)
        super().__setstate__(state)
