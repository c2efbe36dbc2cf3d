"""PyTorch's GradScaler interface. It keeps the order of calls; every decision is made in C++."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.distributed.algorithms import Joinable, JoinHook

from . import _native
from ._masters import masters_of
from ._ranks import Ranks
from ._resident import Resident
from ._session import Session, StepResult, TrainingFailed
from ._stepper import Shared, Stage, Stepper

GROWTH_DEFAULTS = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000}
COUNTS = ("patience", "growth_interval", "hysteresis")


def _configured(base: _native.Config, settings: dict[str, Any]) -> _native.Config:
    config = _native.Config(base)
    for key, value in settings.items():
        if value is None:
            continue
        whole = key in COUNTS
        if isinstance(value, str) or (whole and not (abs(value) < 2**63 and value % 1 == 0)):
            raise ValueError(f"{key} is {value!r}, but must be a {'whole ' if whole else ''}number")
        setattr(config, key, int(value) if whole else float(value))
    return config


class GradScaler(torch.amp.GradScaler, Joinable):
    """A replacement for `torch.amp.GradScaler`. docs/python.md describes it in full.

    Giving `growth_factor`, `backoff_factor`, `growth_interval` or `hysteresis` selects the classic
    rule. Otherwise the scale follows the measured gradients.

    Args:
        max_norm: Clip each optimizer's gradients to this L2 norm.
        patience: Skips that no scale can cure, before `TrainingFailed` is raised.
        min_scale, max_scale: Bounds of the scale, 2**-16 and 2**32 by default.
        guard: Check, skip and report without scaling, for bf16 and fp32.
        model: Gives reports the parameters' names.
        process_group: The ranks that train one model. None: all. False: only this one.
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
        patience: int = 8,
        min_scale: float | None = None,
        max_scale: float | None = None,
        hysteresis: int | None = None,
        guard: bool = False,
        model: torch.nn.Module | None = None,
        process_group: "dist.ProcessGroup | Literal[False] | None" = None,
        sharded: bool = False,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        Joinable.__init__(self)
        if not isinstance(device, str | torch.device | None):
            raise TypeError(f"device is {device!r}, but must be a name such as 'cuda' or 'cpu'")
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
        self._process_group = process_group
        base = _native.Config()
        base.scaling = _native.Scaling.none if guard else _native.Scaling.dynamic
        session = Session(_configured(base, self._settings if self._enabled else {}), record)
        self._shared = Shared(session, Ranks(session, process_group, sharded))
        if model is not None:
            self._shared.names = {id(p): name for name, p in model.named_parameters()}
        self._steppers = weakref.WeakKeyDictionary[torch.optim.Optimizer, Stepper]()
        self._in_step: list[tuple[torch.optim.Optimizer, Stepper]] = []
        self._host_scale = (0.0, torch.zeros(()))

    # The training step.

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        if isinstance(outputs, torch.Tensor):
            self._shared.losses.watch(outputs)
            if self._options["guard"]:
                return outputs
            scale = self._get_scale_async()
            return outputs * (scale if scale.is_cpu else scale.to(outputs.device))
        if isinstance(outputs, str) or not isinstance(outputs, Iterable):
            raise ValueError("outputs must be a Tensor or an iterable of Tensors")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._enabled:
            return
        stepper = self._stepper(optimizer)
        if stepper.stage is Stage.STEPPED:
            raise RuntimeError("unscale_() is being called after step(); call update() first")
        if stepper.stage is Stage.UNSCALED:
            raise RuntimeError(
                "unscale_() has already been called on this optimizer since the last update()"
            )
        self._check(optimizer, stepper, must_write=True)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("Closure use is not supported while the GradScaler is enabled")
        stepper = self._stepper(optimizer)
        if stepper.stage is Stage.STEPPED:
            raise RuntimeError("step() has already been called since the last update()")
        if stepper.stage is Stage.READY:
            self._check(optimizer, stepper, must_write=False)
        result = stepper.step(optimizer, args, kwargs)
        stepper.stage = Stage.STEPPED
        return result

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if not self._enabled:
            return
        shared = self._shared
        steppers = self._end_step()
        if not steppers and new_scale is None and shared.on_host().scaler.state != "failed":
            raise RuntimeError("update() was called, but neither step() nor unscale_() was")
        if steppers and (resident := shared.on_device()) is not None:
            resident.update()
        elif steppers:
            scale = shared.session.scaler.scale
            shared.session.update()
            if shared.session.scaler.scale != scale:
                shared.ranks.confirm_scale()
        if new_scale is not None:
            shared.on_host().scaler.set_scale(float(new_scale))
            shared.session.log()
        elif steppers and steppers[0].gpu is not None and shared.on_device() is None:
            self._move_to_device(steppers)

    def _stepper(self, optimizer: torch.optim.Optimizer) -> Stepper:
        stepper = self._steppers.get(optimizer)
        if stepper is None:
            taken = {each.number for each in self._steppers.values()}
            number = next(n for n in range(len(taken) + 1) if n not in taken)
            stepper = self._steppers[optimizer] = Stepper(self._shared, number, optimizer)
        return stepper

    def _check(self, optimizer: torch.optim.Optimizer, stepper: Stepper, must_write: bool) -> None:
        self._shared.ranks.joining = self._join_config.enable
        try:
            stepper.check(optimizer, must_write)
        except TrainingFailed:
            self._in_step.append((optimizer, stepper))
            self._end_step()
            raise
        self._in_step.append((optimizer, stepper))
        stepper.stage = Stage.UNSCALED

    def _end_step(self) -> list[Stepper]:
        ended, self._in_step = self._in_step, []
        for optimizer, stepper in ended:
            stepper.stage = Stage.READY
            if (masters := masters_of(optimizer)) is not None:
                masters.clear_gradients()
        self._shared.losses.clear()
        self._shared.before_reduction.clear()
        return [stepper for _, stepper in ended]

    def _move_to_device(self, steppers: list[Stepper]) -> None:
        shared, first = self._shared, steppers[0]
        everyone = self._steppers.values()
        if first.gpu is None or shared.session.record is not None:
            return
        if not all(each.needs_no_host and each.gpu == first.gpu for each in everyone):
            return
        resident = shared.resident
        if resident is None or (resident.index, resident.config) != (
            first.gpu,
            shared.session.config,
        ):
            resident = shared.resident = Resident(shared.session, first.gpu, first.device)
        resident.take_over()

    # What happened. On a GPU, each of these waits for it.

    @property
    def state(self) -> str:
        """One of warmup, searching, stable and failed."""
        return self._shared.on_host().scaler.state

    @property
    def last_step(self) -> StepResult:
        """Of the optimizer that was last stepped or unscaled."""
        if (resident := self._shared.on_device()) is not None:
            resident.fetch_last_step()
        return self._shared.session.last_step

    def metrics(self) -> dict[str, float]:
        """Flat and numeric, for TensorBoard or W&B."""
        return self._shared.on_host().metrics()

    def get_scale(self) -> float:
        if (resident := self._shared.on_device()) is not None:
            return resident.scale.item()
        return self._shared.session.scaler.scale if self._enabled else 1.0

    def _get_scale_async(self) -> torch.Tensor:
        if (resident := self._shared.on_device()) is not None:
            return resident.scale
        scale = self._shared.session.scaler.scale
        if scale != self._host_scale[0]:
            # Usable with tensors of any device, and in a later backward pass.
            with torch.inference_mode(False):
                self._host_scale = scale, torch.tensor(scale, dtype=torch.float32, device="cpu")
        return self._host_scale[1]

    # Wrappers of PyTorch's scaler use these two.
    _scale = property(_get_scale_async)

    def _lazy_init_scale_growth_tracker(self, dev: torch.device) -> None:
        pass

    # Settings and checkpoints.

    def reset(self) -> None:
        """As newly constructed. This is the way out of `failed`."""
        self._end_step()
        self._shared.on_host().reset()

    @property
    def patience(self) -> int:
        return self._shared.session.config.patience

    @property
    def min_scale(self) -> float:
        return self._shared.session.scaler.bounds[0]

    @property
    def max_scale(self) -> float:
        return self._shared.session.scaler.bounds[1]

    def _get(self, key: str) -> Any:
        return GROWTH_DEFAULTS[key] if self._settings[key] is None else self._settings[key]

    def _set(self, **settings: Any) -> None:
        if self._enabled:
            session = self._shared.on_host()
            session.reconfigure(_configured(session.config, settings))
        self._settings |= settings

    def get_growth_factor(self) -> float:
        return float(self._get("growth_factor"))

    def set_growth_factor(self, new_factor: float) -> None:
        self._set(growth_factor=new_factor)

    def get_backoff_factor(self) -> float:
        return float(self._get("backoff_factor"))

    def set_backoff_factor(self, new_factor: float) -> None:
        self._set(backoff_factor=new_factor)

    def get_growth_interval(self) -> int:
        return int(self._get("growth_interval"))

    def set_growth_interval(self, new_interval: int) -> None:
        self._set(growth_interval=new_interval)

    def _get_growth_tracker(self) -> int:
        return self._shared.on_host().scaler.clean_steps

    def _is_classic(self) -> bool:
        return any(self._settings[key] is not None for key in (*GROWTH_DEFAULTS, "hysteresis"))

    def state_dict(self) -> dict[str, Any]:
        """Plain types only. It has PyTorch's keys too, so PyTorch's scaler can load it."""
        if not self._enabled:
            return {}
        return {
            "scale": self.get_scale(),
            **{key: self._get(key) for key in GROWTH_DEFAULTS},
            "_growth_tracker": self._get_growth_tracker(),
            "classic": self._is_classic(),
            "scalekeeper": self._shared.on_host().scaler.checkpoint(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes ours or PyTorch's. As with PyTorch, stored growth settings replace this one's."""
        if not self._enabled:
            return
        if missing := {"scale", "_growth_tracker", *GROWTH_DEFAULTS} - state_dict.keys():
            raise RuntimeError(
                f"the state dict lacks {', '.join(sorted(missing))}; "
                "an empty one comes from a GradScaler that was disabled"
            )
        growth = {key: state_dict[key] for key in GROWTH_DEFAULTS}
        classic = state_dict.get("classic", self._is_classic() or growth != GROWTH_DEFAULTS)
        growth = growth if classic and not self._options["guard"] else {}
        session = self._shared.on_host()
        # Tried on a new scaler, so that an error leaves this one as it was.
        config = _configured(session.config, growth)
        scaler = _native.Scaler(config)
        scaler.take_reports()
        if "scalekeeper" in state_dict:
            scaler.restore(state_dict["scalekeeper"])
            # No optimizer is half-way through a step here, so one that was stored open is closed.
            scaler.close_step()
        else:
            scaler.adopt(state_dict["scale"], state_dict["_growth_tracker"])
        self._end_step()
        session.config, session.scaler = config, scaler
        session.log()
        self._settings |= growth

    def __getstate__(self) -> dict[str, Any]:
        group = False if self._process_group is False else None
        arguments = {**self._settings, **self._options, "process_group": group}
        arguments |= {"device": self._device, "enabled": self._enabled}
        return {"arguments": arguments, "state": self.state_dict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        GradScaler.__init__(self, **state["arguments"])
        self.load_state_dict(state["state"])

    # DDP.

    def watch_reduction(
        self, hook: Callable[[Any, GradBucket], torch.futures.Future[torch.Tensor]]
    ) -> Callable[[Any, GradBucket], torch.futures.Future[torch.Tensor]]:
        """Wraps a DDP communication hook, so that an overflow in it is reported as such."""

        def watched(state: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
            if self._enabled:
                self._shared.before_reduction.extend(torch.aminmax(bucket.buffer()))
            return hook(state, bucket)

        return watched

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return _CatchUp(self)

    @property
    def join_device(self) -> torch.device:
        return torch.device(self._device)

    @property
    def join_process_group(self) -> Any:
        return self._process_group or dist.group.WORLD


class _CatchUp(JoinHook):
    """When the inputs have run out everywhere, all ranks take the state of the last to finish."""

    def __init__(self, scaler: GradScaler) -> None:
        self._scaler = scaler

    def post_hook(self, is_last_joiner: bool) -> None:
        scaler, group = self._scaler, self._scaler.join_process_group
        states: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(states, scaler.state_dict() if is_last_joiner else None, group)
        scaler.load_state_dict(next(state for state in states if state is not None))
        Joinable.__init__(scaler)
