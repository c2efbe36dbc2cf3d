"""Where each of DeepSpeed's optimizer wrappers keeps its gradients, its scale and its check.

Releases differ, so each class looks for attributes, and never at a version number.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._gradients import Gradients
from .._native import Writer
from ._wrap import wrap

Pieces = list[tuple[Any, torch.Tensor]]  # A parameter, and this rank's part of its gradient.
Skips = Callable[[], bool]  # Whether to skip this step. Only its first call in a step checks.


class _Holder(NamedTuple):
    """Stands in for the parameter of a gradient that is not in any `.grad`."""

    grad: torch.Tensor
    device: torch.device


class Wrapper:
    needs: tuple[str, ...] = ()  # Attributes, by which the internals are recognised.
    writer = Writer.nobody  # DeepSpeed unscales and clips, in fp32.
    shards = True
    always_scales_loss = True
    norm_is_unscaled = True  # The one that DeepSpeed reports.

    def __init__(self, engine: Any, skips: Skips) -> None:
        self.engine = engine
        self.optimizer = engine.optimizer
        self.skips = skips
        self._counted = b""  # For each parameter, whether this rank adds it to the norm.

    def pieces(self) -> Pieces:
        raise NotImplementedError

    def collect(self, gradients: Gradients) -> None:
        pieces = self.pieces()
        self._describe(gradients, [parameter for parameter, _ in pieces])
        if all(self._counted):
            gradients.collect_tensors([piece for _, piece in pieces])
        else:
            holders: list[Any] = [_Holder(piece, piece.device) for _, piece in pieces]
            gradients.collect(holders, self._counted)

    def _describe(self, gradients: Gradients, parameters: list[Any]) -> None:
        if len(parameters) != len(self._counted):
            self._counted = bytes(not self.shards or self._counts(p) for p in parameters)
            gradients.native.set_names([self.engine.param_names.get(p, "") for p in parameters])

    def _counts(self, parameter: Any) -> bool:
        """Of the copies in several pipeline stages or tensor-parallel ranks, only the first."""
        from deepspeed.utils.bwc import bwc_tensor_model_parallel_rank  # Slow to import.

        if getattr(parameter, "ds_pipe_replicated", False):
            return False
        mpu = self.engine.mpu
        splits_only_sequences = hasattr(mpu, "initialize_sequence_parallel")
        is_first = splits_only_sequences or bwc_tensor_model_parallel_rank(mpu) == 0
        return is_first or self._has_own_part(parameter)

    def _has_own_part(self, parameter: Any) -> bool:
        """Whether each tensor-parallel rank has other values of it."""
        marks = ("model_parallel", "tensor_model_parallel")
        is_expert = getattr(parameter, "ds_zero_placement_family", None) == "autoep_expert"
        return is_expert or any(getattr(parameter, mark, False) for mark in marks)

    def replace_check(self) -> None:
        """Makes DeepSpeed take our decision, and leave the scale alone."""

    def step(self, stock: Callable[[], Any]) -> Any:
        self.optimizer.overflow = self.skips()
        return self.clear() if self.optimizer.overflow else stock()

    def clear(self) -> None:
        self.optimizer.zero_grad()

    def flagged(self) -> bool:
        """Whether DeepSpeed has seen an overflow that the gradients may not show."""
        return False

    def scale_holder(self) -> Any:
        """What has the `cur_scale` that DeepSpeed divides by, or None."""
        return None

    def set_max_norm(self, max_norm: float) -> None:
        if not getattr(self.optimizer, "compute_grad_norm", True):
            raise ValueError("max_norm is given, but zero_optimization.compute_grad_norm is false")
        self.engine._config.gradient_clipping = self.optimizer.clip_grad = max_norm


class Zero(Wrapper):
    """The stock step gets the gradients ready, and clears up after a skip, so it always runs."""

    needs: tuple[str, ...] = ("has_overflow", "_update_scale", "loss_scaler")

    def replace_check(self) -> None:
        optimizer = self.optimizer

        # In bf16 some releases make no check, but each calls this before it reads `overflow`.
        def update_scale(*_: Any, **__: Any) -> None:
            optimizer.overflow = self.skips() or optimizer.overflow

        optimizer.has_overflow = lambda *_, **__: self.skips()
        optimizer._update_scale = update_scale
        if getattr(optimizer, "torch_autocast_gradscaler", None) is not None:
            optimizer.torch_autocast_gradscaler = None
            optimizer.dynamic_loss_scale = True  # So that it still refuses an unscaled backward().

    def step(self, stock: Callable[[], Any]) -> Any:
        self.optimizer.overflow = False
        # DeepSpeed steps one group at a time, and an exception would leave only that one in place.
        inner = self.optimizer.optimizer
        groups = inner.param_groups
        parameters = [group["params"] for group in groups]
        try:
            return stock()
        except BaseException:
            inner.param_groups = groups
            for group, before in zip(groups, parameters, strict=True):
                group["params"] = before
            raise

    def scale_holder(self) -> Any:
        return self.optimizer.loss_scaler


class ZeroOneAndTwo(Zero):
    needs = (*Zero.needs, "averaged_gradients", "params_in_partition", "cpu_offload")

    def pieces(self) -> Pieces:
        optimizer = self.optimizer
        pieces: Pieces = []
        for group, parameters in enumerate(optimizer.params_in_partition):
            if optimizer.cpu_offload:
                flat = optimizer.single_partition_of_fp32_groups[group].grad
                places = (optimizer.grad_position[optimizer.get_param_id(p)] for p in parameters)
                tensors = [flat.narrow(0, start, count) for *_, start, count in places]
            else:
                tensors = optimizer.averaged_gradients.get(group) or []
            real = [t for t in tensors if t.numel() > 0 and not hasattr(t, "_zero_padding")]
            owners = itertools.chain(
                (p for p in parameters if p.numel() > 0), itertools.repeat(None)
            )
            pieces += zip(owners, real, strict=False)
        return pieces

    def flagged(self) -> bool:
        return bool(self.optimizer.cpu_offload and self.optimizer.local_overflow)

    def replace_check(self) -> None:
        super().replace_check()
        self.optimizer.check_grad_overflow = True


class ZeroThree(Zero):
    PARTITIONS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"
    needs = (*Zero.needs, "_overflow_check_and_loss_scale_update", PARTITIONS)

    def pieces(self) -> Pieces:
        optimizer = self.optimizer
        if (stream := optimizer.reduce_and_partition_stream) is not None:
            stream.synchronize()
        partitions = getattr(optimizer, self.PARTITIONS)
        return [(p, partitions[p.ds_id]) for group in optimizer.fp16_groups for p in group]

    def _has_own_part(self, parameter: Any) -> bool:
        """`zero.Init` may have partitioned it over the tensor-parallel ranks too."""
        optimizer = self.optimizer
        if super()._has_own_part(parameter):
            return True
        spans_all = getattr(optimizer, "_grad_norm_counts_every_rank", None)
        return spans_all is not None and bool(
            spans_all([parameter], optimizer._get_param_partition_group(parameter))
        )

    def replace_check(self) -> None:
        super().replace_check()

        # In bf16 the stock one makes no check, and the step would go on to work on the gradients.
        def check(stock: Any, *args: Any, **kwargs: Any) -> bool:
            self.optimizer.overflow = stock(*args, **kwargs) or self.skips()
            return bool(self.optimizer.overflow)

        wrap(self.optimizer, _overflow_check_and_loss_scale_update=check)


class Bf16WithFp32Sums(Wrapper):
    needs = ("fp32_groups_gradient_flat_partition", "clear_hp_grads", "clear_lp_grads")

    def pieces(self) -> Pieces:
        optimizer = self.optimizer
        pieces: Pieces = []
        for group, flat in enumerate(optimizer.fp32_groups_gradient_flat_partition):
            for parameter in optimizer.bf16_groups[group]:
                if (mapping := parameter._hp_mapping) is not None:
                    place = mapping.hp_fragment_address
                    pieces.append((parameter, flat.narrow(0, place.start, place.numel)))
        return pieces

    def clear(self) -> None:
        self.optimizer.clear_hp_grads()
        self.optimizer.clear_lp_grads()


class Unsharded(Wrapper):
    """Without ZeRO, each gradient is in its parameter's `.grad`."""

    always_scales_loss = False
    norm_is_unscaled = False

    def __init__(self, engine: Any, skips: Skips) -> None:
        super().__init__(engine, skips)
        self.shards = engine.mpu is not None or bool(engine.has_moe_layers)

    def parameters(self) -> list[torch.Tensor]:
        raise NotImplementedError

    def collect(self, gradients: Gradients) -> None:
        parameters = self.parameters()
        self._describe(gradients, parameters)
        gradients.collect(parameters, self._counted)

    def _counts(self, parameter: Any) -> bool:
        """Whether this rank has the first of the parameter's copies."""
        engine = self.engine
        if not getattr(parameter, "allreduce", True):  # An expert's.
            return dist.get_rank(engine.expert_data_parallel_group[parameter.group_name]) == 0
        return dist.get_rank(engine.seq_data_parallel_group) == 0 and super()._counts(parameter)


class ZeroNone(Unsharded):
    needs = ("fp16_groups", "overflow_checker", "_update_scale")

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.fp16_groups for parameter in group]

    def scale_holder(self) -> Any:
        return getattr(self.optimizer, "loss_scale_config", self.optimizer)

    def replace_check(self) -> None:
        # The stock step runs only when it is to be applied. Lamb's asks `check_using_norm`.
        checker = self.optimizer.overflow_checker
        checker.has_overflow = checker.check_using_norm = lambda *_, **__: False
        self.optimizer._update_scale = lambda *_, **__: None

    def step(self, stock: Callable[[], Any]) -> Any:
        result = super().step(stock)
        self.clear()  # In bf16, some releases leave the gradients for the next step to add to.
        return result


class Unwrapped(Unsharded):
    """fp32 weights without ZeRO, whose optimizer is the user's own."""

    writer = Writer.if_applied

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def replace_check(self) -> None:
        self.engine.torch_autocast_z0_gradscaler = None
        # The engine clips before it steps, which would spread one NaN to every gradient.
        wrap(self.engine, clip_fp32_gradients=lambda stock: None if self.skips() else stock())

    def set_max_norm(self, max_norm: float) -> None:
        self.engine._config.gradient_clipping = max_norm


# By the exact class, since a subclass such as ZenFlow's steps in a way of its own.
WRAPPERS: dict[str, type[Wrapper]] = {
    "DeepSpeedZeroOptimizer": ZeroOneAndTwo,
    "DeepSpeedZeroOptimizer_Stage3": ZeroThree,
    "FP16_Optimizer": ZeroNone,
    "FP16_UnfusedOptimizer": ZeroNone,
    "BF16_Optimizer": Bf16WithFp32Sums,
}


def wrapper_for(engine: Any, skips: Skips) -> Wrapper:
    optimizer = engine.optimizer
    name = type(optimizer).__name__
    is_own = isinstance(optimizer, torch.optim.Optimizer) and optimizer is engine.basic_optimizer
    kind = Unwrapped if is_own else WRAPPERS.get(name)
    inner = getattr(optimizer, "optimizer", optimizer)
    if optimizer is None or "DummyOptim" in (name, type(inner).__name__) or "ZeRoOffload" in name:
        problem = "it has no optimizer"
    elif kind is None:
        problem = f"it does not know the optimizer wrapper {name}"
    elif getattr(engine, "amp_enabled", lambda: False)():
        problem = "Apex's amp has a loss scaler of its own; use fp16 in its place"
    elif missing := [need for need in kind.needs if not hasattr(optimizer, need)]:
        problem = f"its {name} has no {', '.join(missing)}"
    elif getattr(optimizer, "custom_loss_scaler", False):
        problem = "the loss scale has been overridden"
    else:
        return kind(engine, skips)
    raise RuntimeError(f"scalekeeper cannot attach to this DeepSpeed engine: {problem}")
