"""fp32 master weights for fp16 parameters, behind the one interface that the scaler uses."""

from typing import TypeVar

import torch

from .._devices import never_compiled
from .._gradients import mesh_of
from .places import parameters_of
from .stand_ins import forget_original, use_again
from .sums import is_served, widen
from .weights import Masters

__all__ = [
    "clip_gradients",
    "forget_original",
    "is_served",
    "leaves_of",
    "masters_of",
    "parameters_of",
    "use_again",
    "use_master_weights",
    "widen",
]

ATTRIBUTE = "_scalekeeper_masters"
Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)


def use_master_weights(optimizer: Optimizer, model: torch.nn.Module) -> Optimizer:
    """Makes `optimizer` step fp32 copies of its fp16 parameters, and returns it.

    Micro-batches are then summed in fp32. Under DDP, `model` is the DistributedDataParallel module.
    """
    if not hasattr(torch.Tensor, "grad_dtype"):
        raise RuntimeError(
            f"use_master_weights needs PyTorch 2.10, and this is {torch.__version__}"
        )
    if any(isinstance(member, torch.optim.Optimizer) for member in vars(optimizer).values()):
        raise ValueError(
            f"{type(optimizer).__name__} steps through another optimizer, which would not see the "
            "master weights. Use a plain optimizer, or call use_master_weights before wrapping it."
        )
    if any(mesh_of(p) is not None and p.dtype is torch.float16 for p in parameters_of(optimizer)):
        raise ValueError(
            "use_master_weights does not take DTensors. Keep the parameters in fp32, and give "
            "FSDP2 MixedPrecisionPolicy(param_dtype=torch.float16)."
        )
    if (masters := masters_of(optimizer)) is None:
        setattr(optimizer, ATTRIBUTE, masters := Masters(optimizer))
    masters.serve(model)
    return optimizer


def masters_of(optimizer: torch.optim.Optimizer) -> Masters | None:
    return getattr(optimizer, ATTRIBUTE, None)


def leaves_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """The model's parameters that the optimizer trains, directly or through their masters."""
    masters = masters_of(optimizer)
    return parameters_of(optimizer) if masters is None else masters.leaves()


@never_compiled
def clip_gradients(optimizer: torch.optim.Optimizer, max_norm: float | None) -> None:
    """By PyTorch's means, for a scaler that is disabled."""
    if max_norm is not None:
        if (masters := masters_of(optimizer)) is not None:
            masters.follow_model()
            masters.lend_gradients()
        torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), max_norm)
