"""The Hugging Face Trainer. Its steps go through its accelerator."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

from ._handle import Handle
from ._wrap import Method, overrides, wrap
from .accelerate import AcceleratorHandle

# Between the first of these and the optimizer's step, a subclass could read the gradients.
CLIPS = ("_clip_grad_norm", "_get_grad_norm")
LOOPS = ("_run_epoch", "_inner_training_loop")


def attach(trainer: Any, **options: Any) -> Handle:
    name = getattr(trainer.args.optim, "value", trainer.args.optim)
    if "lomo" in name or "layerwise" in name:
        raise ValueError(f"{name} steps during the backward pass, so its steps cannot be checked")
    return TrainerHandle(trainer, options)


class Synchronizer(transformers.TrainerCallback):  # type: ignore[misc]
    """A run that has failed on the GPU must neither be saved nor seem to have ended well."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save or control.should_training_stop:
            self._handle.synchronize()

    on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._handle.synchronize()


class TrainerHandle(AcceleratorHandle):
    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        super().__init__(trainer.accelerator, options)
        self._trainer = trainer
        if not self._take_over(trainer.accelerator):
            return
        trainer.add_callback(Synchronizer(self))
        wrap(
            trainer,
            create_accelerator_and_postprocess=self._begin_trial,
            train=self._train,
            log=self._log_with_metrics,
            _load_from_checkpoint=self._load_model,
            _save_scaler=self._save_scaler,
            _load_scaler=self._load_scaler,
        )
        if not self._is_deepspeed:
            wrap(trainer, **{name: self._clip for name in CLIPS if hasattr(trainer, name)})
            if hasattr(trainer, "_has_mixed_mesh_grads"):
                wrap(trainer, _has_mixed_mesh_grads=self._never)

    def _begin_trial(self, stock: Method) -> None:
        """Each trial of a hyperparameter search has a new accelerator, and a new scaler's state."""
        self._scaler.release(keep_state=False)
        stock()
        self._take_over(self._trainer.accelerator)

    def _train(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        if self._trainer.accelerator is not self._accelerator:
            self._take_over(self._trainer.accelerator)
        return stock(*args, **kwargs)

    def _models(self) -> Iterator[nn.Module]:
        yield from super()._models()
        # It is not prepared under DataParallel, nor for a second run.
        yield getattr(self._trainer, "model_wrapped", self._trainer.model)

    def _loss_divisor(self) -> float:
        """The Trainer logs the sum of a step's losses."""
        parts: int = getattr(self._trainer, "current_gradient_accumulation_steps", 1)
        return parts * super()._loss_divisor()

    def _never(self, *_: Any) -> bool:
        """The Trainer would clip those by itself, unchecked. Our norm takes any mix of meshes."""
        return False

    def _clip(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        assert self._clipping is not None
        self._clipping.must_write = self._may_read_gradients()
        try:
            return stock(*args, **kwargs)
        finally:
            self._clipping.must_write = True

    def _may_read_gradients(self) -> bool:
        trainer = self._trainer
        return any(overrides(trainer, name, transformers.Trainer) for name in CLIPS + LOOPS) or any(
            overrides(callback, "on_pre_optimizer_step", transformers.TrainerCallback)
            for callback in trainer.callback_handler.callbacks
        )

    def _log_with_metrics(
        self, stock: Method, logs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if "loss" in logs:
            logs.update(self.metrics())
        return stock(logs, *args, **kwargs)

    def _load_model(self, stock: Method, *args: Any, **kwargs: Any) -> None:
        """peft turns the fp16 adapters that it loads into fp32, which would make it another run."""
        model = self._trainer.model
        halves = {name for name, p in model.named_parameters() if p.dtype is torch.float16}
        stock(*args, **kwargs)
        for name, parameter in model.named_parameters():
            if name in halves and parameter.dtype is not torch.float16:
                parameter.data = parameter.data.half()

    def _save_scaler(self, stock: Method, output_dir: str) -> None:
        stock(output_dir)
        if self._trainer.args.should_save:
            self._write_state(output_dir)

    def _load_scaler(self, stock: Method, checkpoint: str | None) -> None:
        if self._scaler.framework_scales:
            stock(checkpoint)
        elif checkpoint is not None:
            self._read_state(checkpoint)
