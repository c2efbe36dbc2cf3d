"""Puts scalekeeper in charge of a DeepSpeed engine's loss scale and overflow check."""

import inspect
import json
import math
import os
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from . import _native
from ._deepspeed_optimizers import WRAPPERS, Wrapper
from ._engine import Engine, Readings
from ._exchange import Exchange
from ._gradients import Gradients
from ._reporting import TrainingFailed, logger
from ._topology import ALONE, Sharing

__all__ = ["Plugin", "attach"]

KNOWN_VERSIONS = "0.20."
KEY = "scalekeeper"
# DeepSpeed squares the scaled gradients in fp32, and skips a step whose sum overflows.
LARGEST_NORM = math.sqrt(torch.finfo(torch.float32).max)


def attach(
    engine: Any, *, patience: int | None = None, record: str | os.PathLike[str] | None = None
) -> "Plugin":
    """Call it on every rank, right after `deepspeed.initialize`. Settings come from its config."""
    if not isinstance(getattr(engine, "_scalekeeper", None), Plugin):
        engine._scalekeeper = Plugin(engine, _recognise(engine), patience, record)
    plugin: Plugin = engine._scalekeeper
    return plugin


def _recognise(engine: Any) -> Wrapper:
    optimizer = engine.optimizer
    name = type(optimizer).__name__
    kind = WRAPPERS.get(name)
    if not deepspeed.__version__.startswith(KNOWN_VERSIONS):
        problem = f"it knows the internals of DeepSpeed {KNOWN_VERSIONS}x only"
    elif kind is None or engine.torch_autocast_enabled():
        problem = f"it needs fp16, bf16 or ZeRO without torch_autocast, and the optimizer is {name}"
    elif missing := [need for need in kind.needs if not hasattr(optimizer, need)]:
        problem = f"its {name} has no {', '.join(missing)}"
    elif getattr(optimizer, "custom_loss_scaler", False):
        problem = "the loss scale has been overridden"
    elif engine.pipeline_parallelism and not kind.scales_loss and engine.fp16_enabled():
        problem = "an fp16 pipeline needs ZeRO stage 1"
    else:
        return kind(optimizer)
    raise RuntimeError(f"scalekeeper cannot attach to DeepSpeed {deepspeed.__version__}: {problem}")


class Plugin(Readings):
    """What `attach` returns. `engine.step()` raises `TrainingFailed` when no scale can help."""

    def __init__(
        self,
        engine: Any,
        wrapper: Wrapper,
        patience: int | None,
        record: str | os.PathLike[str] | None,
    ) -> None:
        text = json.dumps(engine._config._param_dict, default=str)
        config, notices = _native.read_deepspeed_config(text)
        config.patience = config.patience if patience is None else patience
        self._engine = Engine(config, record)
        for notice in notices if self._engine.reporter.is_logging_rank else []:
            logger.warning("%s", notice)
        self._deepspeed = engine
        self._wrapper = wrapper
        self._gradients = Gradients()
        self._gradients.native.set_names(
            [engine.param_names.get(p, "") for p in wrapper.parameters()]
        )
        self._sharing = ALONE
        if dist.get_world_size() > 1:
            exchange = Exchange([dist.group.WORLD], wrapper.shards, torch.device(engine.device))
            self._sharing = Sharing(exchange, is_logging_rank=dist.get_rank() == 0)
        self._scaling_verified = False
        self._failure: TrainingFailed | None = None
        if engine.global_steps > 0:
            self._adopt_stock_scale()

        optimizer = wrapper.optimizer
        wrapper.replace_check(self._decide)
        # The scale must stand until the step has unscaled by it.
        optimizer._update_scale = lambda *_, **__: None
        self._around(optimizer, "step", self._step)
        self._around(engine, "save_checkpoint", self._save)
        self._around(engine, "load_checkpoint", self._load)
        if wrapper.scales_loss:
            self._around(optimizer, "scale_if_loss", self._watch)
        else:
            self._around(engine, "backward", self._backward)
            self._around(engine, "scale", lambda stock, loss: stock(self._scaled(loss)))
        self._publish_scale()

    def reset(self) -> None:
        """As newly attached. This is the way out of `failed`."""
        self._engine.reset()
        self._publish_scale()

    @staticmethod
    def _around(owner: Any, name: str, replacement: Any) -> None:
        stock = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(stock, *args, **kwargs))

    def _publish_scale(self) -> None:
        if (holder := self._wrapper.scale_holder()) is not None:
            holder.cur_scale = self.get_scale()
        self._engine.report()

    def _adopt_stock_scale(self) -> None:
        scale = getattr(self._wrapper.scale_holder(), "cur_scale", 1)
        self._engine.load(self._engine.config, False, None, scale, 0)

    def _watch(self, stock: Any, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            self._engine.watch(value)
        return stock(value)

    def _scaled(self, loss: torch.Tensor) -> torch.Tensor:
        self._engine.watch(loss)
        return loss if not self._engine.scaled else loss.float() * self.get_scale()

    def _backward(self, stock: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Without ZeRO, the engine divides by the scale but never multiplies the loss by it."""
        scaled = self._scaled(loss)
        if not self._scaling_verified and scaled is not loss:
            scaled.register_hook(self._verify_not_scaled_again)
        return stock(scaled, *args, **kwargs) / self.get_scale()

    def _verify_not_scaled_again(self, gradient: torch.Tensor) -> None:
        self._scaling_verified = self.get_scale() != 1
        shares = (1, 1 / self._deepspeed.gradient_accumulation_steps())
        if not any(math.isclose(gradient.item(), share, rel_tol=1e-3) for share in shares):
            raise RuntimeError(
                f"scalekeeper does not recognise how DeepSpeed {deepspeed.__version__} scales the "
                "loss without ZeRO; use ZeRO stage 1, or upgrade scalekeeper"
            )

    def _decide(self) -> bool:
        engine, flagged = self._engine, self._wrapper.flagged()
        try:
            self._gradients.collect_tensors(self._wrapper.gradients())
            # DeepSpeed unscales and clips, in fp32.
            limits: dict[str, Any] = {"flagged": flagged, "largest_norm": LARGEST_NORM}
            engine.check(0, self._gradients, _native.Writer.nobody, self._sharing, **limits)
            return not engine.verdict(0).apply
        except TrainingFailed as failure:
            # DeepSpeed first skips the step, which clears its gradients.
            self._failure = failure
            return True
        finally:
            self._gradients.release()

    def _step(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            result = stock(*args, **kwargs)
        finally:  # Also after an exception, so that the next batch starts a step of its own.
            self._engine.update()
            self._publish_scale()
        if (failure := self._failure) is not None:
            self._failure = None
            self._wrapper.optimizer.zero_grad()
            raise failure
        return result

    def _save(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        client_state = call.arguments.get("client_state") or {}
        call.arguments["client_state"] = {**client_state, KEY: self._engine.checkpoint()}
        return stock(*call.args, **call.kwargs)

    def _load(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        path, client_state = stock(*args, **kwargs)
        ours = (client_state or {}).pop(KEY, None)
        only_weights = (
            inspect.signature(stock).bind(*args, **kwargs).arguments.get("load_module_only")
        )
        if path is not None and not only_weights:
            if ours is None:
                self._adopt_stock_scale()
            else:
                self._engine.load(self._engine.config, False, ours, None, 0)
        self._publish_scale()
        return path, client_state
