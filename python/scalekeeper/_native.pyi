import enum
from collections.abc import Sequence
from typing import Any, overload

import torch

class Scaling(enum.Enum):
    dynamic = 0
    fixed = 1
    none = 2

class Pass(enum.Enum):
    census = 0
    multiply = 1
    unscale = 2
    refresh = 4

class Config:
    scaling: Scaling
    init_scale: float | None
    min_scale: float | None
    max_scale: float | None
    patience: int
    max_norm: float | None
    growth_factor: float | None
    backoff_factor: float | None
    growth_interval: int | None
    hysteresis: int | None
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, original: Config, /) -> None: ...

def read_deepspeed_config(text: str, /) -> tuple[Config, list[str]]: ...

class Evidence:
    flagged: bool
    unscaled: bool
    finite_before_reduction: bool
    loss_excused: bool
    first_tensor: int | None
    max_abs: float
    norm: float
    loss: float | None
    def add_loss(self, loss: float, /) -> None: ...
    def set_rank(self, rank: int, /) -> None: ...
    def set_offender(self, name: str, /) -> None: ...
    def to_bytes(self) -> bytes: ...
    @staticmethod
    def from_bytes(data: bytes, /) -> Evidence: ...
    @staticmethod
    def merge(of_ranks: Sequence[Evidence], shards: bool, /) -> Evidence: ...

class Decision:
    apply: bool
    reason: str
    multiplier: float
    grad_norm: float

class Report:
    severity: str
    message: str

class Failed(Exception):
    """Its arguments are the message, the cause, the step and the reason."""

class CheckpointError(ValueError): ...

class Scaler:
    scale: float
    state: str
    steps: int
    skips: int
    bounds: tuple[float, float]
    clean_steps: int
    loss_excused: bool
    def __init__(self, config: Config, /) -> None: ...
    def check(self, optimizer: int, evidence: Evidence, /) -> Decision: ...
    def would_skip(self, optimizer: int, evidence: Evidence, /) -> bool: ...
    def update(self) -> None: ...
    def close_step(self) -> None: ...
    def set_scale(self, scale: float, /) -> None: ...
    def reconfigure(self, config: Config, /) -> None: ...
    def adopt(self, scale: float, clean_steps: int, /) -> None: ...
    def reset(self) -> None: ...
    def checkpoint(self) -> str: ...
    def restore(self, checkpoint: str, /) -> None: ...
    def take_reports(self) -> list[Report]: ...
    def warnings(self) -> list[tuple[str, bool]]: ...

class Gradients:
    devices: list[int]
    has_fp16: bool
    awaits_write: bool
    def clear(self, count: int, /) -> None: ...
    def put(self, position: int, tensor: torch.Tensor, /) -> bool: ...
    def collect(
        self, groups: list[dict[str, Any]], sources: dict[int, torch.Tensor], /
    ) -> list[tuple[int, torch.Tensor]]: ...
    def collect_pairs(
        self, tensors: list[torch.Tensor], masters: list[torch.Tensor], /
    ) -> list[int]: ...
    def present(self) -> bytes: ...
    def set_names(self, names: list[str], /) -> None: ...
    def run(
        self, into: Evidence, device: int, kind: Pass, multiplier: float, stream: int, /
    ) -> None: ...

# Only in a build with CUDA.
class Resident:
    def __init__(self, config: Config, stream: int, /) -> None: ...
    def check(
        self,
        optimizer: int,
        loss: int,
        gradients: Gradients,
        writes: bool,
        found_inf: int,
        grad_scale: int,
        stream: int,
        /,
    ) -> None: ...
    def update(self, scale: int, stream: int, /) -> None: ...
    def last_decision(self, stream: int, /) -> Decision | None: ...
    def checkpoint(self, stream: int, /) -> str: ...
    def restore(self, checkpoint: str, stream: int, /) -> None: ...
    def take_reports(self) -> list[Report]: ...
