"""GradScaler's settings, and its state as a dict with PyTorch's keys."""

import math
from typing import Any

from . import _native
from ._engine import Engine
from ._reporting import logger

GROWTH_DEFAULTS = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000}
COUNTS = ("patience", "growth_interval", "hysteresis")
Settings = dict[str, Any]  # By the config's keys. None stands for the default.


def configured(base: _native.Config, settings: Settings) -> _native.Config:
    config = _native.Config(base)
    for key, value in settings.items():
        if value is None:
            continue
        whole = key in COUNTS
        if isinstance(value, str) or (whole and not (abs(value) < 2**63 and value % 1 == 0)):
            raise ValueError(f"{key} is {value!r}, but must be a {'whole ' if whole else ''}number")
        setattr(config, key, int(value) if whole else float(value))
    return config


def growth_setting(settings: Settings, key: str) -> Any:
    return GROWTH_DEFAULTS[key] if settings[key] is None else settings[key]


def _is_classic(settings: Settings) -> bool:
    return any(settings[key] is not None for key in (*GROWTH_DEFAULTS, "hysteresis"))


def state_of(engine: Engine, settings: Settings) -> dict[str, Any]:
    return {
        "scale": engine.scale,
        **{key: growth_setting(settings, key) for key in GROWTH_DEFAULTS},
        "_growth_tracker": engine.clean_steps,
        "classic": _is_classic(settings),
        "scalekeeper": engine.checkpoint(),
    }


def load_state(engine: Engine, settings: Settings, state: dict[str, Any]) -> None:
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
