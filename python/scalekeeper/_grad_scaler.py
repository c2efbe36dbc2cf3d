"""PyTorch's GradScaler interface. It keeps the order of calls; every decision is made in C++."""

import gc
import warnings
import weakref
from collections.abc import Iterable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.distributed.algorithms import Joinable

from . import _native
from ._checkpoints import Checkpoints
from ._ddp import DDPMethods
from ._devices import HOST, never_compiled
from ._engine import Engine
from ._join import Joins
from ._leftovers import Leftovers
from ._native import MOST_OPTIMIZERS, Stage
from ._optimizer import TrackedOptimizer
from ._private import PrivateNames
from ._record import RecordPath
from ._reporting import StepResult
from ._scale import ScaleTensors
from ._settings import SettingsMethods, configured
from ._topology import Topology, is_distributed
from .frameworks._by_hand import mend_calling_accelerator, watch_assignments
from .masters import clip_gradients
from .origin._watch import ModelWatch


class GradScaler(SettingsMethods, Checkpoints, PrivateNames, DDPMethods):
    """A replacement for `torch.amp.GradScaler`. docs/python.md describes it in full.

    Giving `growth_factor`, `backoff_factor`, `growth_interval` or `hysteresis` selects the classic
    rule. Otherwise the scale follows the measured gradients.

    Args:
        max_norm: Clip each optimizer's gradients to this L2 norm.
        patience: Skips that no scale can cure, before `TrainingFailed` is raised.
        min_scale, max_scale: Bounds of the scale, 2**-16 and 2**32 by default.
        guard: Check, skip and report without scaling, for bf16 and fp32.
        model: Has reports tell where an Inf or NaN arose, and keeps bad batches out of the running
            statistics. Under DDP or FSDP it gives the process group.
        replay: May call the model again on a bad batch, to locate a fault that does not recur.
        rescue: Moves the modules that overflow to fp32, and trains on. It implies `replay`.
        process_group: The ranks that train one model. False: only this one.
        sharded: Each rank has a part of the gradients in plain tensors, as a pipeline stage has.
        record: A JSON Lines file to which each step is appended, for `scalekeeper explain`.
    """

    def __init__(
        self,
        device: str | torch.device | None = None,
        init_scale: float | None = None,
        growth_factor: float | None = None,
        backoff_factor: float | None = None,
        growth_interval: int | None = None,
        enabled: bool = True,
        *,
        max_norm: float | None = None,
        patience: int | None = None,
        min_scale: float | None = None,
        max_scale: float | None = None,
        hysteresis: int | None = None,
        guard: bool = False,
        model: torch.nn.Module | None = None,
        replay: bool = False,
        rescue: bool = False,
        process_group: "dist.ProcessGroup | Literal[False] | None" = None,
        sharded: bool = False,
        record: RecordPath = None,
    ) -> None:
        Joinable.__init__(self)
        watch_assignments()
        if not isinstance(device, str | torch.device | None):
            raise TypeError(f"device is {device!r}, but must be a name such as 'cuda' or 'cpu'")
        if model is None and (replay or rescue):
            raise ValueError(
                f"{'rescue' if rescue else 'replay'}=True needs the model; pass model="
            )
        self._device = torch.device(device or "cuda").type
        self._enabled = enabled
        if enabled and not guard and self._device == "cuda" and not torch.cuda.is_available():
            message = "CUDA is not available, so the GradScaler is disabled; pass 'cpu' to use it"
            warnings.warn(message, stacklevel=2)
            self._enabled = False
        self._settings: dict[str, Any] = {
            "init_scale": init_scale,
            "growth_factor": growth_factor,
            "backoff_factor": backoff_factor,
            "growth_interval": growth_interval,
            "max_norm": max_norm,
            "patience": patience,
            "min_scale": min_scale,
            "max_scale": max_scale,
            "hysteresis": hysteresis,
        }
        self._options: dict[str, Any] = {"guard": guard, "sharded": sharded, "record": record}
        base = _native.Config()
        base.scaling = _native.Scaling.none if guard else _native.Scaling.dynamic
        self._has_scaled = False
        self._engine = Engine(configured(base, self._settings if self._enabled else {}), record)
        self._scales = ScaleTensors(self._engine)
        self._leftovers = Leftovers(self._engine, model)
        self._topology = Topology(model, process_group, sharded)
        self._ddp_modules = self._topology.ddp_modules() if self._enabled else []
        self._joins = Joins(self, self._ddp_modules)
        self._optimizers = weakref.WeakKeyDictionary[torch.optim.Optimizer, TrackedOptimizer]()
        self._loss_device = HOST
        self._stored_fp32_modules = []
        weakref.finalize(self, self._engine.close)
        if model is not None and self._enabled:
            ModelWatch(model, self._engine, self._repair, replay=replay, rescue=rescue).attach()

    # The training step.

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        if isinstance(outputs, torch.Tensor):
            return self._scale_tensor(outputs)
        if isinstance(outputs, str) or not isinstance(outputs, Iterable):
            raise ValueError("outputs must be a Tensor or an iterable of Tensors")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    @never_compiled
    def _scale_tensor(self, loss: torch.Tensor) -> torch.Tensor:
        if not self._has_scaled:
            self._has_scaled = True
            mend_calling_accelerator(self)
        engine = self._engine
        if engine.in_step:
            stages = [engine.stage(tracked.number) for tracked in self._optimizers.values()]
            if Stage.interrupted in stages:  # The other ranks will have called update().
                self._end_step()
        if engine.model_watch is not None:
            engine.model_watch.note_loss(loss)
        if loss.numel() == 1 and loss.is_floating_point():
            self._watch_loss(loss)
        self._loss_device = loss.device
        scaled = loss * self._scale_on(loss.device) if engine.scaled else loss
        self._leftovers.expect_backward(scaled)
        return scaled

    def _watch_loss(self, loss: torch.Tensor) -> None:
        self._engine.watch(loss)

    @never_compiled
    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        if self._enabled:
            self._unscale(optimizer)
        else:
            clip_gradients(optimizer, self._settings["max_norm"])

    def _unscale(
        self, optimizer: torch.optim.Optimizer, must_write: bool = True, **options: Any
    ) -> TrackedOptimizer:
        """Checks the gradients ahead of `step`. Unless it `must_write`, nobody may read them."""
        tracked = self._track(optimizer)
        stage = self._leftovers.stage(tracked)
        if stage is Stage.stepped and not self._engine.checked(tracked.number):
            return tracked  # accelerate unscales for all, even one that has just stepped.
        if stage is Stage.stepped:
            raise RuntimeError("unscale_() is being called after step(); call update() first")
        if stage is Stage.checked and not self._engine.checked(tracked.number):
            if self._leftovers.was_kept_for_later(tracked):
                return tracked
            self._leftovers.start_afresh(tracked)
        elif stage is not Stage.ready:
            raise RuntimeError(
                "unscale_() has already been called on this optimizer since the last update()"
            )
        self._check(optimizer, tracked, must_write, **options)
        return tracked

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if "closure" in kwargs and (self._enabled or self._settings["max_norm"] is not None):
            raise RuntimeError("Closure use is not supported while the GradScaler scales or clips")
        if not self._enabled:
            clip_gradients(optimizer, self._settings["max_norm"])
            return optimizer.step(*args, **kwargs)
        tracked, apply = self._decide(optimizer)
        return tracked.step(optimizer, apply, args, kwargs)

    @never_compiled
    def _decide(self, optimizer: torch.optim.Optimizer) -> tuple[TrackedOptimizer, bool]:
        tracked = self._track(optimizer)
        stage = self._leftovers.stage(tracked)
        if stage is Stage.stepped:
            raise RuntimeError(
                "step() has already been called since the last update()"
                if self._engine.checked(tracked.number)
                else "step() has already used these gradients, and no backward pass has come since"
            )
        if stage is Stage.ready and not self._check(optimizer, tracked, must_write=False):
            raise RuntimeError(
                "none of this optimizer's parameters has a gradient, so a step would train "
                "nothing. Was it made for other parameters than the model has now, are they "
                "frozen, or is backward() missing?"
            )
        self._leftovers.steps += 1
        return tracked, tracked.begin_step(optimizer)

    @never_compiled
    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if not self._enabled:
            return
        if self._engine.in_step:
            self._end_step()
        elif new_scale is None and self.state != "failed":
            raise RuntimeError("update() was called, but neither step() nor unscale_() was")
        if new_scale is not None:
            self._set_scale(new_scale)

    def _end_step(self) -> None:
        self._move_scale(self._engine.update)
        if self._engine.model_watch is not None:
            self._engine.model_watch.end_step()

    def _repair(self) -> bool:
        accepted: list[bool] = []
        self._move_scale(lambda: accepted.append(self._engine.repair()))
        return accepted[0]

    def _track(self, optimizer: torch.optim.Optimizer) -> TrackedOptimizer:
        self._refuse_overrides()
        if (tracked := self._optimizers.get(optimizer)) is None:
            if self._optimizers and is_distributed():
                gc.collect()  # So that a dead optimizer's number is free on every rank or on none.
            taken = {each.number for each in self._optimizers.values()}
            number = min(set(range(len(taken) + 1)) - taken)
            if number == MOST_OPTIMIZERS:
                raise RuntimeError(
                    f"a GradScaler serves up to {number} optimizers; use a second one"
                )
            self._engine.reopen(number)
            tracked = TrackedOptimizer(self._engine, number, optimizer)
            self._leftovers.add(tracked, optimizer)
            self._optimizers[optimizer] = tracked
        tracked.follow(optimizer, self._topology.model)
        return tracked

    def _check(
        self,
        optimizer: torch.optim.Optimizer,
        tracked: TrackedOptimizer,
        must_write: bool,
        **options: Any,
    ) -> bool:
        if self._engine.checked(tracked.number):  # An exception has kept update() from coming.
            self._end_step()
        if self._engine.model_watch is not None:
            self._engine.model_watch.begin_check()
        if tracked.masters is not None:
            tracked.masters.loans.replayed = self._leftovers.captured
        topology = None if self._joins.under_way else self._topology
        uncleared = self._leftovers.begin_check(tracked)
        found = tracked.check(
            optimizer, topology, self._scales, must_write, never_cleared=uncleared, **options
        )
        if tracked.is_shared:
            self._leftovers.end_shared_check(tracked)
        return found

    # What happened.

    def poll(self) -> None:
        """Call it after each replay of a CUDA graph that holds a whole step. It does not wait.

        It logs the messages of the step four replays ago, and raises its `TrainingFailed`.
        """
        self._engine.raising(self._engine.poll)
        self._engine.report()

    def synchronize(self) -> None:
        """The same for every step so far, which waits for the GPU."""
        self._engine.raising(self._engine.synchronize)
        self._engine.report()

    def last_step_of(self, optimizer: torch.optim.Optimizer) -> StepResult:
        """As `last_step`, for one of several optimizers."""
        tracked = self._optimizers.get(optimizer)
        return StepResult() if tracked is None else self._read().result(tracked.number)

    def _read(self) -> Engine:
        if (edited := self._scales.take_edit()) is not None:
            self._set_scale(edited)
        return super()._read()

    def get_scale(self) -> float:
        self._leftovers.scale_was_read = True
        return super().get_scale() if self._enabled else 1.0

    def reset(self) -> None:
        """As newly constructed. This is the way out of `failed`."""
        self._move_scale(self._engine.reset)
        if self._engine.model_watch is not None:
            self._engine.model_watch.restart([])

    def __getstate__(self) -> dict[str, Any]:
        arguments = {**self._settings, **self._options}
        arguments |= {"device": self._device, "enabled": self._enabled}
        return {"arguments": arguments, "state": self.state_dict(), "ranks": self._topology.facts()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        GradScaler.__init__(self, **state["arguments"])
        if "ranks" in state:
            self._topology.take_facts(state["ranks"])
        self._stored_fp32_modules = state["state"].get("fp32_modules", [])
        self.load_state_dict(state["state"])
