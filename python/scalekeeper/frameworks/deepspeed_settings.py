"""The scaler's settings, from a DeepSpeed engine's config and from `attach`'s keywords."""

import json
from typing import Any

import torch

from .. import _native
from .._settings import configured

SCALE_KEYWORDS = (
    "init_scale",
    "min_scale",
    "max_scale",
    "growth_factor",
    "backoff_factor",
    "growth_interval",
    "hysteresis",
)
MODEL_KEYWORDS = ("model", "replay", "rescue")
SERVED = (*SCALE_KEYWORDS, "patience", "max_norm", "record", "guard", "enabled", *MODEL_KEYWORDS)
# GradScaler's other keywords, and why each has no place here.
REFUSED = {
    "device": "the engine knows its device",
    "process_group": "the engine knows its ranks",
    "sharded": "the engine knows how its gradients are sharded",
}
CONFIG_KEYS = ("communication_data_type", "seq_parallel_communication_data_type")


def check_keywords(engine: Any, options: dict[str, Any]) -> None:
    for key, value in options.items():
        if key in REFUSED and value not in (None, False):
            raise ValueError(f"attach() takes no {key} for a DeepSpeed engine: {REFUSED[key]}")
        if key not in SERVED and key not in REFUSED:
            raise TypeError(f"attach() has no keyword {key!r}; it takes {', '.join(SERVED)}")
    if options.get("process_group") is False and torch.distributed.get_world_size() > 1:
        raise ValueError("process_group is False, but an engine's ranks must all skip together")
    if not options.get("enabled", True):
        raise ValueError("enabled is False; to train with DeepSpeed's own scaler, do not attach")
    if options.get("model") not in (None, engine, engine.module):
        raise ValueError("model is not the one that this DeepSpeed engine trains; leave it out")
    if options.get("guard") and computes_in_fp16(engine):
        raise ValueError("guard is True, but the engine trains in fp16, which needs a loss scale")
    for key in ("rescue", "replay"):
        if options.get(key) and (obstacle := _obstacle_to_replay(engine)):
            raise ValueError(
                f"{key}=True calls the model again outside the engine, which {obstacle} does not "
                "allow; leave it out, and a fault that recurs is still located"
            )


def _obstacle_to_replay(engine: Any) -> str | None:
    if engine.zero_optimization_partition_weights():
        return "ZeRO stage 3"
    if engine.pipeline_parallelism:
        return "a pipeline"
    if engine.has_moe_layers:
        return "a mixture of experts"
    return None if engine.mpu is None else "model parallelism"


def autocasts_to_fp16(engine: Any) -> bool:
    enabled = getattr(engine, "torch_autocast_enabled", lambda: False)()
    return bool(enabled and engine.torch_autocast_dtype() is torch.float16)


def computes_in_fp16(engine: Any) -> bool:
    return bool(engine.fp16_enabled()) or autocasts_to_fp16(engine)


def read_settings(engine: Any, options: dict[str, Any]) -> tuple[_native.Config, list[str]]:
    """The config, in which keywords outrank the engine's keys, and the notices about it."""
    given = engine._config._param_dict
    # Trainers put values that JSON lacks into other keys, such as an infinite `steps_per_print`.
    keys = {key: given[key] for key in CONFIG_KEYS if key in given}
    in_fp16 = computes_in_fp16(engine)
    if in_fp16:
        keys["fp16"] = {**given.get("fp16", {}), "enabled": True}
    elif engine.bfloat16_enabled():
        keys["bf16"] = {**given.get("bf16", given.get("bfloat16", {})), "enabled": True}
    config, notices = _native.read_deepspeed_config(json.dumps(keys, default=str))

    settings = {key: options.get(key) for key in (*SCALE_KEYWORDS, "patience", "max_norm")}
    alone = _native.Config()
    alone.scaling = config.scaling
    _native.Engine(configured(alone, settings))  # Its errors name keywords, not the config's keys.
    return configured(config, settings | {"max_norm": None}), notices  # DeepSpeed clips.
