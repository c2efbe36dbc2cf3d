"""What the tracer needs to know of an operation, and how it would end in a wider type."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map

from ._state import RandomState, random_state_kept
from ._tensors import HALVES, measurable

COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd")
# These leave memory as they find it.
UNWRITTEN = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty"}
UNWRITTEN |= {"new_empty_strided", "resize_", "resize_as_", "set_", "_unsafe_view", "record_stream"}
UNWRITTEN |= {"all_gather_copy_in"}  # FSDP's, which fills only this rank's part.
# Their schemas call them views, but they may bring new values.
NOT_ONLY_VIEWS = {"lift_fresh", "to"}
# These write their first argument without reading it.
OVERWRITING = {"copy_", "fill_", "zero_", "bernoulli_", "uniform_", "normal_", "_foreach_copy_"}
# These expect -Inf in their input.
MASKING = ("softmax", "logsumexp", "attention", "nll_loss", "cross_entropy")


@dataclass(frozen=True)
class Traits:
    computes: bool = True
    collective: bool = False
    random: bool = False
    expects_mask: bool = False
    # Fused attention also returns workspaces, which it pads with Inf.
    only_first_output: bool = False
    written: tuple[tuple[int, str], ...] = ()  # The arguments' positions and names.
    reads_written: bool = False

    def written_values(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [args[n] if n < len(args) else kwargs.get(name) for n, name in self.written]


@functools.cache
def traits_of(operation: Any) -> Traits:
    if not isinstance(operation, torch._ops.OpOverload):  # Such as flex attention.
        return Traits(expects_mask=True, only_first_output="backward" not in operation.name())
    name, parameters = operation.overloadpacket.__name__, operation._schema.arguments
    written = [
        (n, each)
        for n, each in enumerate(parameters)
        if each.alias_info and each.alias_info.is_write
    ]
    reshapes = operation.is_view or torch.Tag.inplace_view in operation.tags
    return Traits(
        computes=name in NOT_ONLY_VIEWS or not (reshapes or name in UNWRITTEN),
        collective=operation.namespace in COLLECTIVES,
        random=torch.Tag.nondeterministic_seeded in operation.tags,
        expects_mask=any(word in name for word in MASKING),
        only_first_output="attention" in name and "backward" not in name,
        written=tuple((n, each.name) for n, each in written),
        reads_written=name not in OVERWRITING
        and operation.namespace != "fsdp"
        and not any(each.kwarg_only for _, each in written),
    )


class Call(NamedTuple):
    """An operation with its arguments as they were before it ran."""

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random_state: RandomState | None

    def is_constant(self) -> bool:
        """Whether it is `torch.tensor` of a single number."""
        return self.operation is torch.ops.aten.lift_fresh.default and self.args[0].dim() == 0

    def has_literal_fault(self) -> bool:
        values = (*self.args, *self.kwargs.values())
        return self.is_constant() or any(
            isinstance(each, float) and not math.isfinite(each) for each in values
        )

    def results_in(self, dtype: torch.dtype) -> list[torch.Tensor] | None:
        """Runs it again on copies in `dtype`. None if it has no kernel for that."""

        def convert(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                floating = value.is_floating_point()
                return value.detach().to(dtype if floating else value.dtype, copy=True)
            narrow = isinstance(value, torch.dtype) and value in (*HALVES, torch.float32)
            return dtype if narrow else value

        traits = traits_of(self.operation)
        try:
            args, kwargs = tree_map(convert, (self.args, self.kwargs))
            with random_state_kept():
                if self.random_state is not None:
                    self.random_state.restore()
                result = self.operation(*args, **kwargs)
        except (RuntimeError, TypeError):
            return None
        return outputs_of(traits, args, kwargs, result)

    def true_magnitude(self, dtype: torch.dtype, faults: int) -> float | None:
        """The largest result in a type wider than `dtype`, if that has fewer than `faults` faults.

        NaN if it runs in no wider type.
        """
        wider = [torch.float32, torch.float64] if dtype in HALVES else [torch.float64]
        if dtype is torch.float16:
            wider.append(torch.bfloat16)  # Fused attention on a GPU takes nothing wider.
        ran = False
        for each in wider:
            if (ran and each is torch.bfloat16) or (results := self.results_in(each)) is None:
                continue
            ran = True
            results = [torch.view_as_real(r) if r.is_complex() else r for r in results]
            if sum(int((~result.isfinite()).sum()) for result in results) < faults:
                finite = [result.nan_to_num(0, 0, 0) for result in results if result.numel()]
                return max(float(result.abs().max()) for result in finite)
        return None if ran else math.nan


def outputs_of(
    traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> list[torch.Tensor]:
    if result is None:
        return measurable(traits.written_values(args, kwargs))
    outputs = measurable([result])
    return outputs[:1] if traits.only_first_output else outputs
