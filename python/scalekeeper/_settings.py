"""GradScaler's settings."""

from typing import Any

from . import _native
from ._base import ScalerBase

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


class SettingsMethods(ScalerBase):
    @property
    def patience(self) -> int:
        return self._engine.config.patience

    @property
    def min_scale(self) -> float:
        return self._engine.bounds[0]

    @property
    def max_scale(self) -> float:
        return self._engine.bounds[1]

    def _set(self, **settings: Any) -> None:
        if self._enabled:
            config = configured(self._engine.config, settings)
            self._move_scale(self._engine.reconfigure, config)
            self._engine.config = config
        self._settings |= settings

    def get_growth_factor(self) -> float:
        return float(growth_setting(self._settings, "growth_factor"))

    def set_growth_factor(self, new_factor: float) -> None:
        self._set(growth_factor=new_factor)

    def get_backoff_factor(self) -> float:
        return float(growth_setting(self._settings, "backoff_factor"))

    def set_backoff_factor(self, new_factor: float) -> None:
        self._set(backoff_factor=new_factor)

    def get_growth_interval(self) -> int:
        return int(growth_setting(self._settings, "growth_interval"))

    def set_growth_interval(self, new_interval: int) -> None:
        self._set(growth_interval=new_interval)
