"""Puts scalekeeper in charge of a DeepSpeed engine's loss scale and overflow check."""

import functools
import inspect
import math
import types
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._engine import Engine, Readings
from .._exchange import Exchange
from .._gradients import Gradients
from .._reporting import TrainingFailed, logger
from .._topology import ALONE, Sharing
from ..origin._watch import ModelWatch
from ._wrap import wrap
from .deepspeed_backward import BackwardPasses
from .deepspeed_optimizers import wrapper_for
from .deepspeed_settings import check_keywords, read_settings

# In a checkpoint's client state.
KEY, FP32_KEY = "scalekeeper", "scalekeeper_fp32_modules"
# DeepSpeed squares the scaled gradients in fp32, and skips a step whose sum overflows.
LARGEST_NORM = math.sqrt(torch.finfo(torch.float32).max)


def attach(engine: Any, **options: Any) -> "Plugin":
    """Call it on every rank, right after `deepspeed.initialize`.

    Settings come from the engine's config, and `GradScaler`'s keywords outrank them.
    """
    if not hasattr(type(engine), "_take_model_step"):
        raise TypeError(f"{type(engine).__name__} is not a DeepSpeed engine that trains")
    plugin: Plugin | None = vars(engine).get("_scalekeeper")
    if plugin is None:
        plugin = engine._scalekeeper = Plugin(engine, options)
    elif options and options != plugin.options:
        raise ValueError(f"this engine is already attached, with the options {plugin.options}")
    return plugin


class Plugin(Readings):
    """What `attach` returns. `engine.step()` raises `TrainingFailed` when no scale can help."""

    def __init__(self, engine: Any, options: dict[str, Any]) -> None:
        self.options = options
        self._deepspeed = engine
        self._wrapper = wrapper = wrapper_for(engine, self._skips)
        check_keywords(engine, options)
        config, notices = read_settings(engine, options)
        self._engine = Engine(config, options.get("record"))
        if (max_norm := options.get("max_norm")) is not None:
            wrapper.set_max_norm(float(max_norm))
        for notice in notices if self._engine.reporter.is_logging_rank else []:
            logger.warning("%s", notice)
        self._gradients = Gradients()
        self._sharing = ALONE
        if dist.get_world_size() > 1:
            exchange = Exchange([dist.group.WORLD], wrapper.shards, torch.device(engine.device))
            self._sharing = Sharing(exchange, is_logging_rank=dist.get_rank() == 0)
        self._skip: bool | None = None  # This step's decision, once it is made.
        self._failure: TrainingFailed | None = None
        self._in_engine_step = False
        if engine.micro_steps > 0 or engine.global_steps > 0:
            self._adopt_stock_scale()

        searches = {key: bool(options.get(key)) for key in ("replay", "rescue")}
        self._watch = ModelWatch(engine.module, self._engine, self._repair, **searches)
        self._watch.attach()
        self._backward = BackwardPasses(engine, wrapper, self._engine)
        wrapper.replace_check()
        optimizer = wrapper.optimizer
        optimizer.overflow = False
        self._stock_step = optimizer.step
        # PyTorch's schedulers need it to be a method, with the attributes that they gave it.
        step = functools.wraps(optimizer.step)(lambda _, *a, **k: self._optimizer_step(*a, **k))
        optimizer.step = types.MethodType(step, optimizer)
        wrap(
            engine, **{"train_batch" if engine.pipeline_parallelism else "step": self._engine_step}
        )
        wrap(engine, save_checkpoint=self._save, load_checkpoint=self._load)
        self._publish()

    def reset(self) -> None:
        """As newly attached. This is the way out of `failed`."""
        self._engine.reset()
        self._watch.restart([])
        self._publish()

    @property
    def fp32_modules(self) -> list[str]:
        """The names of the modules that `rescue=True` has moved to fp32."""
        return list(self._watch.fp32_modules)

    def _repair(self) -> bool:
        accepted = self._engine.repair()
        self._publish()
        return accepted

    def _publish(self) -> None:
        self._backward.publish_scale(self._engine.scale)
        self._engine.report()

    # The step.

    def _engine_step(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        """A failure is raised only here, once DeepSpeed has finished the step as a skipped one."""
        engine = self._deepspeed
        steps, micro_steps = engine.global_steps, engine.micro_steps
        ends_window = engine.pipeline_parallelism or self._is_boundary()
        try:
            self._in_engine_step = True
            result = stock(*args, **kwargs)
        except BaseException:
            self._abandon_step(ends_window, micro_steps)
            raise
        finally:
            self._in_engine_step = False
        if engine.global_steps > steps and engine.monitor.enabled and engine.global_rank == 0:
            metrics = self.metrics().items()
            engine.monitor.write_events([(*pair, engine.global_samples) for pair in metrics])
        self._raise_failure()
        return result

    def _is_boundary(self) -> bool:
        engine = self._deepspeed
        every_step = not getattr(engine, "managed_gradient_accumulation", lambda: True)()
        return every_step or bool(engine.is_gradient_accumulation_boundary())

    def _optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._wrapper.optimizer
        try:
            result = self._wrapper.step(functools.partial(self._stock_step, *args, **kwargs))
            self._engine.note_step(0)
        finally:
            self._end_step()
        if optimizer.overflow:
            optimizer._global_grad_norm = math.inf
        elif not self._wrapper.norm_is_unscaled:
            optimizer._global_grad_norm = self.last_step.grad_norm
        if not self._in_engine_step:
            self._raise_failure()
        return result

    def _skips(self) -> bool:
        if self._skip is None:
            self._skip = self._check()
        return self._skip

    def _check(self) -> bool:
        engine, wrapper = self._engine, self._wrapper
        self._watch.begin_check()
        if self._backward.scales - {engine.scale}:
            logger.warning("a step is dropped, as the loss scale was set between its micro-batches")
            return True
        if self._backward.loss is not None:
            engine.watch_value(self._backward.loss.item(), _native.Watched.loss)
        try:
            wrapper.collect(self._gradients)
            limits: dict[str, Any] = {"flagged": wrapper.flagged(), "largest_norm": LARGEST_NORM}
            if not engine.check(0, self._gradients, wrapper.writer, self._sharing, **limits):
                raise RuntimeError("no parameter has a gradient; is engine.backward() missing?")
            return not engine.verdict(0).apply
        except TrainingFailed as failure:
            self._failure = failure
            return True
        finally:
            self._gradients.release()

    def _end_step(self) -> None:
        """The scale moves only now, as DeepSpeed has unscaled by it."""
        self._skip = None
        self._backward.forget()
        self._engine.update()
        self._publish()
        self._watch.end_step()

    def _abandon_step(self, ends_window: bool, micro_steps: int) -> None:
        """After an exception, lets the next batch start as it would have without one."""
        engine = self._deepspeed
        self._failure = None
        engine._running_engine_step = False
        for timer in engine.timers.get_timers().values():
            timer.reset()
        if not engine.pipeline_parallelism:
            engine.micro_steps = micro_steps + 1
        if ends_window:
            engine.losses = None
            self._skip = True
            try:
                self._wrapper.step(self._stock_step)  # A skip clears the gradients.
            finally:
                self._end_step()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    # Checkpoints.

    def _adopt_stock_scale(self) -> None:
        config, holder = self._engine.config, self._wrapper.scale_holder()
        if config.scaling is _native.Scaling.dynamic and self._deepspeed.fp16_enabled():
            self._engine.load(config, False, None, holder.cur_scale, 0)

    def _save(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        client_state = call.arguments.get("client_state") or {}
        ours = {KEY: self._engine.checkpoint(), FP32_KEY: self.fp32_modules}
        call.arguments["client_state"] = {**client_state, **ours}
        return stock(*call.args, **call.kwargs)

    def _load(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        """The scaler's state counts as part of the optimizer's."""
        call = inspect.signature(stock).bind(*args, **kwargs).arguments
        wanted = call.get("load_optimizer_states", True) and not call.get("load_module_only")
        try:
            path, client_state = stock(*args, **kwargs)
            ours = (client_state or {}).pop(KEY, None)
            regions = self._watch.resolve((client_state or {}).pop(FP32_KEY, []))
            if path is not None and wanted and ours is None:
                self._adopt_stock_scale()
            elif path is not None and wanted:
                self._engine.load(self._engine.config, False, ours, None, 0)
            self._watch.restart(regions)
        finally:
            self._publish()
        return path, client_state
