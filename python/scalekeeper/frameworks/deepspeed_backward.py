"""The backward passes of a DeepSpeed step: the loss that they add up to, and the scale in them."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._engine import Engine
from ._wrap import wrap
from .deepspeed_optimizers import Wrapper

# A scale that shows in the loss's gradient, whatever the number of micro-batches it is divided by.
PROBE = 2.0**40


class BackwardPasses:
    """Without ZeRO, releases from 0.18.3 on divide by the scale but never multiply the loss by it.

    The first backward pass finds out whether this one does. If not, a hook multiplies the loss's
    gradient, so that the loss which DeepSpeed logs and returns stays as it is.
    """

    def __init__(self, deepspeed: Any, wrapper: Wrapper, engine: Engine) -> None:
        self._deepspeed = deepspeed
        self._wrapper = wrapper
        self._engine = engine
        # None until it is known.
        self._stock_scales = True if wrapper.always_scales_loss or not engine.scaled else None
        self.loss: torch.Tensor | None = None  # Of this step so far, as DeepSpeed would log it.
        self.scales: set[float] = set()  # That this step's gradients were made with.

        if deepspeed.pipeline_parallelism:
            # A pipeline finds its methods in this table, and calls its base class's backward().
            deepspeed._INSTRUCTION_MAP = {
                kind: functools.partial(self._run_stage, stock)
                if kind.__name__ == "BackwardPass"
                else stock
                for kind, stock in deepspeed._INSTRUCTION_MAP.items()
            }
            return
        wrap(deepspeed, backward=self._backward)
        if hasattr(type(deepspeed), "scale"):
            wrap(deepspeed, scale=self._scale)

    def forget(self) -> None:
        self.loss = None
        self.scales.clear()

    def publish_scale(self, scale: float) -> None:
        if (holder := self._wrapper.scale_holder()) is not None:
            holder.cur_scale = scale

    def _backward(self, stock: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        averaged = kwargs.get("scale_wrt_gas", True)  # A decorator hides the method's signature.
        return self._run(lambda given: stock(given, *args, **kwargs), loss, averaged)

    def _scale(self, stock: Any, loss: Any) -> Any:
        """For `engine.scale(loss).backward()`."""
        return self._run(stock, loss, averaged=True)

    def _run_stage(self, stock: Any, pipeline: Any, **kwargs: Any) -> None:
        def run(loss: torch.Tensor | None) -> None:
            if loss is not None:
                pipeline.loss = loss
            stock(pipeline, **kwargs)

        self._run(run, pipeline.loss if pipeline.is_last_stage() else None, averaged=True)

    def _run(self, stock: Callable[[Any], Any], loss: Any, averaged: bool) -> Any:
        scale = self._engine.scale
        self.publish_scale(scale)
        self.scales.add(scale)
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            return stock(loss)
        share = loss.detach().to(torch.float32, copy=True).reshape(())
        if averaged:  # Lightning has divided it too.
            share *= self._engine.loss_divisor / self._deepspeed.gradient_accumulation_steps()
        if self._engine.model_watch is not None:
            self._engine.model_watch.note_loss(loss)
        result = stock(loss) if self._stock_scales else self._run_scaled(stock, loss, scale)
        self.loss = share if self.loss is None else self.loss + share
        return result

    def _run_scaled(self, stock: Callable[[Any], Any], loss: torch.Tensor, scale: float) -> Any:
        def multiply(gradient: torch.Tensor) -> torch.Tensor:
            if self._stock_scales is None:
                self._stock_scales = gradient.item() > 1
            return gradient * (scale / PROBE if self._stock_scales else scale)

        hooked = loss.to(torch.float32, copy=True)
        hooked.register_hook(multiply)  # type: ignore[no-untyped-call, unused-ignore]
        try:
            self.publish_scale(PROBE if self._stock_scales is None else scale)
            return stock(hooked)
        finally:
            self.publish_scale(scale)
