"""GradScaler's state, as a dict with PyTorch's keys."""

import math
from typing import Any

from ._base import ScalerBase
from ._engine import Engine
from ._reporting import logger
from ._settings import GROWTH_DEFAULTS, Settings, configured, growth_setting
from .origin._watch import warn_of_missing_model


def _is_classic(settings: Settings) -> bool:
    return any(settings[key] is not None for key in (*GROWTH_DEFAULTS, "hysteresis"))


def _state_of(engine: Engine, settings: Settings) -> dict[str, Any]:
    return {
        "scale": engine.scale,
        **{key: growth_setting(settings, key) for key in GROWTH_DEFAULTS},
        "_growth_tracker": engine.clean_steps,
        "classic": _is_classic(settings),
        "scalekeeper": engine.checkpoint(),
    }


def _load_state(engine: Engine, settings: Settings, state: dict[str, Any]) -> None:
    """Changes `settings` too. After an error, nothing has changed."""
    if missing := {"scale", "_growth_tracker", *GROWTH_DEFAULTS} - state.keys():
        raise RuntimeError(
            f"the state dict lacks {', '.join(sorted(missing))}; "
            "an empty one comes from a GradScaler that was disabled"
        )
    growth = {key: state[key] for key in GROWTH_DEFAULTS}
    classic = state.get("classic", _is_classic(settings) or growth != GROWTH_DEFAULTS)
    growth = growth if classic and engine.scaled else {}
    config = configured(engine.config, growth)
    checkpoint, scale = state.get("scalekeeper"), float(state["scale"])
    collapsed = checkpoint is None and engine.scaled and not _is_usable(scale, engine.bounds[0])
    given = None if collapsed or not engine.scaled else scale
    differs = any(settings[key] != value for key, value in growth.items())
    engine.load(config, differs, checkpoint, given, int(state["_growth_tracker"]))
    engine.config = config
    settings |= growth
    if collapsed and engine.reporter.is_logging_rank:
        logger.warning(
            "the stored scale of %g had collapsed; starting from %g", scale, engine.scale
        )


def _is_usable(scale: float, floor: float) -> bool:
    """PyTorch's scaler halves for as long as the loss is NaN, down to zero."""
    return math.isfinite(scale) and scale >= min(floor, 2.0**-16)


class Checkpoints(ScalerBase):
    _stored_fp32_modules: list[str]  # From a checkpoint, while there is no model.

    @property
    def fp32_modules(self) -> list[str]:
        """The names of the modules that `rescue=True` has moved to fp32."""
        watch = self._engine.model_watch
        return list(self._stored_fp32_modules if watch is None else watch.fp32_modules)

    def state_dict(self) -> dict[str, Any]:
        """Plain types only. It has PyTorch's keys too, so PyTorch's scaler can load it."""
        if not self._enabled:
            return {}
        state = _state_of(self._read(), self._settings)
        return state | {"fp32_modules": self.fp32_modules} if self.fp32_modules else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes ours or PyTorch's. As with PyTorch, stored growth settings replace this one's."""
        if not self._enabled:
            return
        watch, names = self._engine.model_watch, list(state_dict.get("fp32_modules", ()))
        regions = [] if watch is None else watch.resolve(names)
        self._move_scale(_load_state, self._engine, self._settings, state_dict)
        if watch is not None:
            watch.restart(regions)
        elif names != self._stored_fp32_modules:
            self._stored_fp32_modules = names
            warn_of_missing_model(names)
