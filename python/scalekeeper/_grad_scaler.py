"""PyTorch's GradScaler interface. It keeps the order of calls; every decision is made in C++."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.amp.grad_scaler import OptState
from torch.distributed.algorithms import Joinable, JoinHook

from . import _native
from ._join import CatchUp
from ._masters import gradients_lent, masters_of, parameters_of
from ._private import PrivateNames
from ._ranks import Ranks
from ._scale import capturing
from ._session import Session, StepResult, TrainingFailed
from ._shared import Shared
from ._stepper import Stepper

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


class GradScaler(PrivateNames, Joinable):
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
        weakref.finalize(self, self._shared.close)

    # The training step.

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        if isinstance(outputs, torch.Tensor):
            shared = self._shared
            if not (outputs.is_cuda and capturing()):  # A captured loss has no value yet.
                shared.losses.watch(outputs)
            shared.home = outputs.device
            return outputs if self._options["guard"] else outputs * shared.scale_on(shared.home)
        if isinstance(outputs, str) or not isinstance(outputs, Iterable):
            raise ValueError("outputs must be a Tensor or an iterable of Tensors")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._enabled:
            self._clip_unchecked(optimizer)
            return
        stepper = self._stepper(optimizer)
        if stepper.stage is OptState.STEPPED:
            raise RuntimeError("unscale_() is being called after step(); call update() first")
        if stepper.stage is OptState.UNSCALED:
            raise RuntimeError(
                "unscale_() has already been called on this optimizer since the last update()"
            )
        self._check(optimizer, stepper, must_write=True)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if "closure" in kwargs and (self._enabled or self._settings["max_norm"] is not None):
            raise RuntimeError("Closure use is not supported while the GradScaler scales or clips")
        if not self._enabled:
            self._clip_unchecked(optimizer)
            return optimizer.step(*args, **kwargs)
        stepper = self._stepper(optimizer)
        if stepper.stage is OptState.STEPPED:
            raise RuntimeError("step() has already been called since the last update()")
        if stepper.stage is OptState.READY:
            self._check(optimizer, stepper, must_write=False)
        result = stepper.step(optimizer, args, kwargs)
        stepper.stage = OptState.STEPPED
        return result

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if not self._enabled:
            return
        shared = self._shared
        held = self._held_gradients()
        before = self._scale.clone() if held else None
        steppers = self._end_step()
        if not steppers and new_scale is None and shared.on_host().scaler.state != "failed":
            raise RuntimeError("update() was called, but neither step() nor unscale_() was")
        if steppers and (resident := shared.on_device()) is not None:
            resident.update()
        elif steppers:
            scale = shared.session.scaler.scale
            shared.session.update()
            shared.publish_scale()
            shared.ranks.end_step(scale_changed=shared.session.scaler.scale != scale)
        if new_scale is not None:
            shared.set_scale(float(new_scale))
        if held and ((ratio := self._scale / before).is_cuda or ratio != 1):
            with torch.no_grad():
                for gradient in held:
                    gradient.mul_(ratio.to(gradient.device))
        if new_scale is None and steppers and steppers[0].gpu is not None:
            self._move_to_device(steppers[0].gpu, steppers[0].device)

    def _held_gradients(self) -> list[torch.Tensor]:
        """Those of optimizers that sit this step out. They must follow the scale."""
        if len(self._steppers) == len(self._in_step):
            return []
        taken = {id(p.grad) for each, _ in self._in_step for p in parameters_of(each)}
        held: dict[int, torch.Tensor] = {}
        for optimizer, stepper in self._steppers.items():
            if stepper.stage is OptState.READY:
                with gradients_lent(optimizer) as parameters:
                    held |= {id(p.grad): p.grad for p in parameters if p.grad is not None}
        return [gradient for key, gradient in held.items() if key not in taken]

    def _clip_unchecked(self, optimizer: torch.optim.Optimizer) -> None:
        if (max_norm := self._settings["max_norm"]) is not None:
            with gradients_lent(optimizer) as parameters:
                torch.nn.utils.clip_grad_norm_(parameters, max_norm)

    def _stepper(self, optimizer: torch.optim.Optimizer) -> Stepper:
        stepper = self._steppers.get(optimizer)
        if stepper is None:
            taken = {each.number for each in self._steppers.values()}
            number = next(n for n in range(len(taken) + 1) if n not in taken)
            stepper = self._steppers[optimizer] = Stepper(self._shared, number, optimizer)
        return stepper

    def _check(self, optimizer: torch.optim.Optimizer, stepper: Stepper, must_write: bool) -> None:
        if capturing():
            raise RuntimeError(
                "a CUDA graph can hold scale() and the backward pass, but not step() or unscale_()"
            )
        self._shared.ranks.joining = self._join_config.enable
        try:
            stepper.check(optimizer, must_write)
        except TrainingFailed:
            self._in_step.append((optimizer, stepper))
            self._end_step()
            raise
        self._in_step.append((optimizer, stepper))
        stepper.stage = OptState.UNSCALED

    def _end_step(self) -> list[Stepper]:
        ended, self._in_step = self._in_step, []
        for optimizer, stepper in ended:
            stepper.stage = OptState.READY
            if (masters := masters_of(optimizer)) is not None:
                masters.return_gradients()
        self._shared.losses.clear()
        self._shared.before_reduction.clear()
        return [stepper for _, stepper in ended]

    def _move_to_device(self, gpu: int, device: torch.device) -> None:
        shared = self._shared
        if shared.on_device() is not None or shared.session.record is not None:
            return
        if all(each.needs_no_host and each.gpu == gpu for each in self._steppers.values()):
            shared.move_to(gpu, device)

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
        self._shared.follow_edit()
        if (resident := self._shared.on_device()) is not None:
            return resident.scale.item()
        return self._shared.session.scaler.scale if self._enabled else 1.0

    # Settings and checkpoints.

    def reset(self) -> None:
        """As newly constructed. This is the way out of `failed`."""
        self._end_step()
        self._shared.on_host().reset()
        self._shared.publish_scale()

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
            self._shared.publish_scale()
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
        self._shared.publish_scale()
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
        return CatchUp(self)

    @property
    def join_device(self) -> torch.device:
        return torch.device(self._device)

    @property
    def join_process_group(self) -> Any:
        return self._process_group or dist.group.WORLD
