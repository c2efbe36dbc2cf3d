"""Where an Inf or NaN arose, as a value. Its wording comes from C++."""

from dataclasses import dataclass, field
from typing import Literal

from .. import _native

Phase = Literal["forward", "backward"]
Kind = Literal["overflow", "invalid", "input", "weight"]
Rescue = Literal["unavailable", "possible", "tried"]


@dataclass(frozen=True)
class Origin:
    """`str()` tells it in a sentence, with advice.

    Attributes:
        module: The innermost module's qualified name. Empty for the model's own code, and for code
            outside the model, such as the loss: `in_model` tells which.
        operation: The ATen name, or in the backward pass the autograd node's.
        source: The innermost "file:line" outside PyTorch, in the forward pass.
        magnitude: Of an overflow, the true largest value.
        rank: In a job of several ranks.
        tensor: The name of the weight, if that is the kind.
        dtype: The type that overflowed: "fp16", "bf16" or "fp32".
    """

    module: str
    operation: str
    source: str
    phase: Phase
    kind: Kind
    magnitude: float | None = None
    rank: int | None = None
    in_model: bool = True
    tensor: str = ""
    dtype: str = "fp16"
    rescue: Rescue = field(default="unavailable", repr=False, compare=False)
    replayable: bool = field(default=True, repr=False, compare=False)

    def native(self) -> "_native.Origin":
        native = _native.Origin()
        native.module = self.module if self.in_model else None
        native.operation, native.source, native.tensor = self.operation, self.source, self.tensor
        native.phase = _native.Origin.Phase[self.phase]
        native.kind = _native.Origin.Kind[self.kind]
        native.dtype = _native.Origin.DType[self.dtype]
        native.rescue = _native.Origin.Rescue[self.rescue]
        native.magnitude, native.rank = self.magnitude, self.rank
        return native

    def __str__(self) -> str:
        native = self.native()
        return f"{native.message} {native.advice}"
