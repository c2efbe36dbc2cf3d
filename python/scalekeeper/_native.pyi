import enum
from collections.abc import Callable
from typing import Any, overload

import torch

EMULATED: bool
LAG: int
MOST_OPTIMIZERS: int
SHARE_BYTES: int
WARNINGS: tuple[str, ...]

class Scaling(enum.Enum):
    dynamic = 0
    fixed = 1
    none = 2

class Pass(enum.Enum):
    census = 0
    multiply = 1
    unscale = 2
    refresh = 4
    write_back = 5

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
def probe(device: int, /) -> str: ...
def host_waits() -> int: ...

class Failed(Exception): ...
class CheckpointError(ValueError): ...
class Fp16InPlace(ValueError): ...

class Census:
    positive_inf: int
    negative_inf: int
    nan: int
    overflowing: int
    offenders: int
    sum_squares: float
    max_abs: float
    first: tuple[int, int] | None
    def merge(self, other: Census, /) -> Census: ...

class Checksums:
    def forget(self) -> None: ...

class Gradients:
    only_gpu: int | None
    first_fp16: int | None
    def changed(self, groups: list[dict[str, Any]], /) -> bool: ...
    def start(self, count: int, /) -> None: ...
    def add(self, position: int, tensor: torch.Tensor, counted: bool, /) -> bool: ...
    def lend(
        self,
        leaves: list[torch.Tensor],
        parameters: list[torch.Tensor],
        buffers: list[torch.Tensor | None],
        counted: bytes,
        /,
    ) -> list[int]: ...
    def collect(self, parameters: list[torch.Tensor], counted: bytes, /) -> list[int]: ...
    def collect_tensors(self, tensors: list[Any], masters: list[Any], /) -> list[int]: ...
    def put_others(
        self, census: Callable[[float], Census], multiply: Callable[[float], None], /
    ) -> None: ...
    def present(self) -> bytes: ...
    def set_names(self, names: list[str], /) -> None: ...
    def name(self, position: int, /) -> str: ...
    def run(
        self, kind: Pass, multiplier: float, /, checksums: Checksums | None = None
    ) -> Census: ...

class Decision:
    apply: bool
    reason: str
    grad_norm: float

class Report:
    severity: str
    message: str

class Origin:
    class Phase(enum.Enum):
        forward = 0
        backward = 1

    class Kind(enum.Enum):
        overflow = 0
        invalid = 1
        input = 2
        weight = 3

    class Rescue(enum.Enum):
        unavailable = 0
        possible = 1
        tried = 2

    class DType(enum.Enum):
        fp16 = 0
        bf16 = 1
        fp32 = 2

    module: str | None
    operation: str
    source: str
    tensor: str
    phase: Phase
    kind: Kind
    dtype: DType
    magnitude: float | None
    rank: int | None
    rescue: Rescue
    message: str
    advice: str

def failure_message(failure: Report, found: Origin | None, /) -> str: ...
def search_message(step: int, found: Origin | None, replayed: bool, /) -> str: ...
def rescue_message(step: int, origin: Origin, modules: list[str], /) -> str: ...

class StepSummary:
    step: int
    optimizer: int
    several_optimizers: bool
    decision: Decision
    loss: float | None
    scale: float
    state: str
    warnings: int

# scaler/include/scalekeeper/engine.hpp describes the rest.

class Writer(enum.Enum):
    always = 0
    if_applied = 1
    optimizer = 2
    nobody = 3

class Watched(enum.Enum):
    loss = 0
    before_reduction = 1

class Stage(enum.Enum):
    ready = 0
    checked = 1
    interrupted = 2
    stepped = 3

class Mark:
    @staticmethod
    def update() -> Mark: ...
    @staticmethod
    def backward() -> Mark: ...
    @staticmethod
    def found(optimizer: int, /) -> Mark: ...
    @staticmethod
    def left(optimizer: int, /) -> Mark: ...

class Verdict:
    apply: bool
    on_gpu: bool
    folded: bool
    grad_scale: float

class Ranks:
    def __init__(
        self,
        rank: int,
        count: int,
        shards: bool,
        mine: int,
        all: int,
        gather: Callable[[], None],
        /,
    ) -> None: ...

class Engine:
    in_step: bool
    gpu: int | None
    keeps_steps: bool
    # On a GPU, these wait.
    scale: float
    bounds: tuple[float, float]
    steps: int
    skips: int
    clean_steps: int
    state: str
    warnings: list[bool]
    def __init__(self, config: Config, /) -> None: ...
    def watch_value(self, value: float, what: Watched, /) -> None: ...
    def watch_on_gpu(self, address: int, what: Watched, /) -> None: ...
    def follow(self, optimizer: int, gradients: Gradients, scale: int, /) -> bool: ...
    def run_check(
        self,
        optimizer: int,
        gradients: Gradients,
        writer: Writer,
        outputs: int,
        ranks: Ranks | None,
        max_norm: float | None,
        flagged: bool,
        loss_is_local: bool,
        never_cleared: bool,
        largest_norm: float,
    ) -> bool: ...
    def begin_step(self, optimizer: int, /) -> Verdict: ...
    def end_step(self, optimizer: int, /) -> None: ...
    def reopen(self, optimizer: int, /) -> None: ...
    def update(self) -> None: ...
    def poll(self) -> None: ...
    def synchronize(self) -> None: ...
    def flush(self) -> None: ...
    def note(self, mark: Mark, /) -> None: ...
    def rescale(self, gradients: Gradients, mark: Mark, all: bool, /) -> None: ...
    def stage(self, optimizer: int, /) -> Stage: ...
    def verdict(self, optimizer: int, /) -> Verdict: ...
    def checked(self, optimizer: int, /) -> bool: ...
    def decision(self, optimizer: int, /) -> Decision | None: ...
    def wait(self) -> None: ...
    def checkpoint(self) -> str: ...
    def load(
        self,
        config: Config,
        reconfigures: bool,
        checkpoint: str | None,
        scale: float | None,
        clean_steps: int,
    ) -> None: ...
    def set_scale(self, scale: float, /) -> None: ...
    def reconfigure(self, config: Config, /) -> None: ...
    def repair(self) -> bool: ...
    def reset(self) -> None: ...
    def take_news(self) -> tuple[list[Report], list[StepSummary]]: ...
