"""Where each of DeepSpeed's optimizer wrappers keeps its gradients, its scale and its check."""

from collections.abc import Callable
from typing import Any

import torch

Tensors = list[torch.Tensor | None]
Decide = Callable[[], bool]  # Returns whether to skip.


class Wrapper:
    needs: tuple[str, ...] = ()  # Attributes, by which the internals are recognised.
    shards = True
    scales_loss = True  # The engine does that for this wrapper.

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def gradients(self) -> Tensors:
        raise NotImplementedError

    def replace_check(self, decide: Decide) -> None:
        raise NotImplementedError

    def parameters(self) -> list[torch.Tensor]:
        """One for each gradient, where they correspond."""
        return []

    def flagged(self) -> bool:
        return False

    def scale_holder(self) -> Any:
        return getattr(self.optimizer, "loss_scaler", None)


class ZeroOneAndTwo(Wrapper):
    needs = ("averaged_gradients", "check_overflow", "check_grad_overflow", "loss_scaler")

    def gradients(self) -> Tensors:
        optimizer = self.optimizer
        if optimizer.cpu_offload:
            return [partition.grad for partition in optimizer.single_partition_of_fp32_groups]
        groups = range(len(optimizer.bit16_groups))
        return [gradient for n in groups for gradient in optimizer.averaged_gradients[n]]

    def flagged(self) -> bool:
        return bool(self.optimizer.cpu_offload and self.optimizer.local_overflow)

    def replace_check(self, decide: Decide) -> None:
        def check_overflow(partition_gradients: bool = True) -> None:
            self.optimizer.overflow = decide()

        self.optimizer.check_grad_overflow = True
        self.optimizer.check_overflow = check_overflow


class ZeroThree(Wrapper):
    needs = (
        "grad_partitions_flat_buffers",
        "_overflow_check_and_loss_scale_update",
        "_loss_scale_update_and_overflow_cleanup",
        "loss_scaler",
    )

    def gradients(self) -> Tensors:
        buffers: Tensors = list(self.optimizer.grad_partitions_flat_buffers.values())
        if (stream := self.optimizer.reduce_and_partition_stream) is not None:
            stream.synchronize()
        return buffers

    def replace_check(self, decide: Decide) -> None:
        # The stock one makes no check in bf16.
        def check(update_scale: bool = True) -> bool:
            optimizer = self.optimizer
            optimizer.overflow = decide()
            if update_scale:
                optimizer._loss_scale_update_and_overflow_cleanup()
            return bool(optimizer.overflow)

        self.optimizer._overflow_check_and_loss_scale_update = check


class ZeroNone(Wrapper):
    needs = ("fp16_groups", "overflow_checker", "loss_scale_config")
    shards = False
    scales_loss = False

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.fp16_groups for parameter in group]

    def gradients(self) -> Tensors:
        return [parameter.grad for parameter in self.parameters()]

    def scale_holder(self) -> Any:
        return self.optimizer.loss_scale_config

    def replace_check(self, decide: Decide) -> None:
        # The unfused wrapper's check() calls this too.
        self.optimizer.overflow_checker.has_overflow = lambda *_, **__: decide()


class Bf16WithFp32Sums(Wrapper):
    needs = ("fp32_groups_gradient_flat_partition", "clear_hp_grads", "clear_lp_grads")

    def gradients(self) -> Tensors:
        return list(self.optimizer.fp32_groups_gradient_flat_partition)

    def replace_check(self, decide: Decide) -> None:
        optimizer, stock_step = self.optimizer, self.optimizer.step

        def step(closure: Any = None) -> None:
            optimizer.overflow = decide()
            if optimizer.overflow:
                optimizer.clear_hp_grads()
                optimizer.clear_lp_grads()
            else:
                stock_step(closure)

        optimizer.step = step


WRAPPERS: dict[str, type[Wrapper]] = {
    "DeepSpeedZeroOptimizer": ZeroOneAndTwo,
    "DeepSpeedZeroOptimizer_Stage3": ZeroThree,
    "FP16_Optimizer": ZeroNone,
    "FP16_UnfusedOptimizer": ZeroNone,
    "BF16_Optimizer": Bf16WithFp32Sums,
}
