"""Lightning's Trainer, from `lightning.pytorch` or `pytorch_lightning`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from ..masters import leaves_of, parameters_of
from ._clipping import unscale
from ._handle import Handle
from ._strategies import CHECKPOINT_KEY, StrategyHandle, forward_zero_grad
from ._wrap import Method, base_named, overrides, wrap


def attach(trainer: Any, **options: Any) -> Handle:
    return TrainerHandle(trainer, options)


def _has_hook(instance: Any, name: str, base_name: str) -> bool:
    base = base_named(instance, base_name)
    return base is None or overrides(instance, name, base)


class TrainerHandle(StrategyHandle):
    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        strategy, precision = trainer.strategy, trainer.precision_plugin
        super().__init__(strategy, precision, options)
        self._trainer = trainer
        self._must_write = True
        if not self._claim(trainer):
            return
        wrap(precision, pre_backward=self._pre_backward)
        wrap(strategy, training_step=self._training_step)
        wrap(trainer._logger_connector, log_metrics=self._log_metrics)
        if self._is_deepspeed:
            wrap(strategy, init_deepspeed=self._init_deepspeed)
            self._serve_engine(strategy.model)
            return
        wrap(strategy, setup_optimizers=self._setup_optimizers)
        wrap(trainer.fit_loop, on_run_end=self._on_run_end)
        wrap(
            precision,
            backward=self._backward,
            optimizer_step=self._optimizer_step,
            clip_gradients=self._clip_gradients,
            on_save_checkpoint=self._on_save_checkpoint,
            on_load_checkpoint=self._on_load_checkpoint,
        )
        self._serve()  # A hook or a callback may have called us, after the optimizers were made.

    def _init_deepspeed(self, stock: Method) -> None:
        stock()
        self._serve_engine(self._strategy.model)

    def _setup_optimizers(self, stock: Method, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        self._serve()

    def _serve(self) -> None:
        strategy = self._strategy
        if strategy.optimizers:
            self._scaler.serve([strategy.model], strategy.optimizers)

    # The step.

    def _training_step(self, stock: Method, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if (watch := self._source._engine.model_watch) is None:
            return stock(batch, *args, **kwargs)
        with watch.running_on(batch):
            output = stock(batch, *args, **kwargs)
        trainer = self._trainer
        is_left_out = output is None and trainer.lightning_module.automatic_optimization
        if is_left_out or trainer.fit_loop._skip_backward:
            watch.leave_out_batch(output.get("loss") if isinstance(output, Mapping) else output)
        return output

    def _pre_backward(self, stock: Method, tensor: torch.Tensor, module: Any) -> Any:
        is_divided = module.automatic_optimization
        self._expect_loss(self._trainer.accumulate_grad_batches if is_divided else 1)
        return stock(self._scaled(tensor), module)

    def _backward(self, stock: Method, *args: Any, **kwargs: Any) -> None:
        for wrapper in self._strategy._lightning_optimizers:  # Lightning makes them anew at times.
            forward_zero_grad(wrapper)
        frozen = self._toggled_off()
        try:
            for parameter in frozen:
                parameter.requires_grad_(False)
            with self._scaler.backward_pass():
                stock(*args, **kwargs)
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)

    def _toggled_off(self) -> list[torch.Tensor]:
        """The fp16 parameters whose master weights `toggle_optimizer` has frozen in their place."""
        optimizers = self._scaler.optimizers
        return [
            leaf
            for optimizer in (optimizers if len(optimizers) > 1 else ())
            for leaf, held in zip(leaves_of(optimizer), parameters_of(optimizer), strict=True)
            if leaf.requires_grad and not held.requires_grad
        ]

    def _optimizer_step(
        self, _: Method, optimizer: Optimizer, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        scaler, result = self._scaler, closure()
        if self._trainer.fit_loop._skip_backward:
            return result  # Weight averaging is renewing the statistics, and trains nothing.
        if optimizer not in scaler.optimizers:  # A callback has replaced it.
            self._serve()
        if self._may_read_gradients(model):
            unscale(scaler, [optimizer])
        self._must_write = False
        try:
            self._precision._after_closure(model, optimizer)
        finally:
            self._must_write = True
        if result is None and model.automatic_optimization and not scaler.has_gradients(optimizer):
            return None  # training_step() has left this batch out.
        output = scaler.step(optimizer, **kwargs)
        scaler.update()
        return result if output is None else output

    def _may_read_gradients(self, module: Any) -> bool:
        hook = "on_before_optimizer_step"
        return (
            _has_hook(module, hook, "LightningModule")
            or _has_hook(module, "configure_gradient_clipping", "LightningModule")
            or _has_hook(module, "clip_gradients", "LightningModule")
            or any(_has_hook(callback, hook, "Callback") for callback in self._trainer.callbacks)
        )

    def _clip_gradients(
        self, _: Method, optimizer: Any, clip_val: float = 0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        if clip_val <= 0:
            return
        optimizer = (
            optimizer.optimizer if base_named(optimizer, "LightningOptimizer") else optimizer
        )
        if gradient_clip_algorithm == "norm":
            self._clip_by_norm(optimizer, clip_val, must_write=self._must_write)
        else:
            unscale(self._scaler, [optimizer])
            torch.nn.utils.clip_grad_value_(leaves_of(optimizer), clip_val)

    def _on_run_end(self, stock: Method) -> None:
        self.synchronize()
        stock()

    def _log_metrics(self, stock: Method, metrics: Any, *args: Any, **kwargs: Any) -> None:
        if self._trainer.loggers and self._trainer.training:
            ours = {name: torch.tensor(value) for name, value in self._with_metrics({}).items()}
            self._trainer.callback_metrics.update(ours)
            metrics = {**ours, **metrics}
        stock(metrics, *args, **kwargs)

    # Checkpoints. Under fp16, the precision plugin saves and loads the scaler by itself.

    def _on_save_checkpoint(self, stock: Method, checkpoint: dict[str, Any]) -> None:
        self.synchronize()
        stock(checkpoint)
        if not self._scaler.framework_scales:
            checkpoint[CHECKPOINT_KEY] = self.state_dict()

    def _on_load_checkpoint(self, stock: Method, checkpoint: dict[str, Any]) -> None:
        stock(checkpoint)
        is_fitting = self._trainer.state.fn == "fit"
        if is_fitting and not self._scaler.framework_scales:
            self.load_state_dict(checkpoint.get(CHECKPOINT_KEY, {}))
