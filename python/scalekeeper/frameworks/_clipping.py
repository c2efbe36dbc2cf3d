"""A framework's gradient clipping, done after the check, and in the same pass where it can be."""

import math
from collections.abc import Callable, Iterable

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_pre_hooks

from .._devices import never_compiled
from .._grad_scaler import GradScaler
from .._native import Stage
from ..masters import is_served, leaves_of, masters_of, widen

Parameters = torch.Tensor | Iterable[torch.Tensor]


def as_list(parameters: Parameters) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


def stage_of(scaler: GradScaler, optimizer: Optimizer) -> Stage:
    return scaler._leftovers.stage(scaler._track(optimizer))


def is_unchecked(scaler: GradScaler, optimizer: Optimizer) -> bool:
    return stage_of(scaler, optimizer) is Stage.ready


@never_compiled
def unscale(scaler: GradScaler, optimizers: Iterable[Optimizer]) -> None:
    """Unlike `unscale_`, it may be called twice in a step."""
    for optimizer in optimizers:
        if is_unchecked(scaler, optimizer):
            scaler.unscale_(optimizer)


@never_compiled
def clip_by_norm(
    scaler: GradScaler,
    optimizers: list[Optimizer],
    parameters: list[torch.Tensor],
    max_norm: float,
    norm_type: float = 2,
    *,
    must_write: bool = True,
    clip_shards: Callable[[], torch.Tensor] | None = None,
) -> torch.Tensor:
    """Returns the true norm from before clipping, without a wait for the device.

    Unless it `must_write`, a fused optimizer may be left to unscale and clip during its step.
    `clip_shards` is for plain tensors that are sharded, if the check's own norm will not do.
    """
    given = _trained(parameters)
    leaves = {optimizer: _trained(leaves_of(optimizer)) for optimizer in optimizers}
    owners = [optimizer for optimizer, ids in leaves.items() if not ids.isdisjoint(given)]
    if scaler._engine.scaled:  # Nothing unscales the gradients that no optimizer uses.
        given &= set().union(*leaves.values())
    is_one_optimizers = len(owners) == 1 and leaves[owners[0]] == given
    if is_one_optimizers and norm_type == 2 and max_norm > 0 and is_unchecked(scaler, owners[0]):
        return _check_and_clip(scaler, owners[0], float(max_norm), must_write)
    unscale(scaler, owners)
    if clip_shards is not None:
        return clip_shards()
    return _clip([p for p in parameters if id(p) in given], max_norm, norm_type)


@never_compiled
def clip_partial_sums(
    scaler: GradScaler, parameters: list[torch.Tensor], max_norm: float, norm_type: float
) -> torch.Tensor:
    """For gradients that are still being accumulated. They stay scaled, and are not checked."""
    for parameter in parameters:
        if parameter.grad is not None and is_served(parameter):
            widen(parameter)
    scale = scaler._get_scale_async() if scaler._engine.scaled else 1
    return _clip(parameters, max_norm, norm_type, scale)


def _trained(parameters: list[torch.Tensor]) -> set[int]:
    return {id(parameter) for parameter in parameters if parameter.requires_grad}


def _check_and_clip(
    scaler: GradScaler, optimizer: Optimizer, max_norm: float, must_write: bool
) -> torch.Tensor:
    limit = min(max_norm, scaler._settings["max_norm"] or math.inf)
    our_hooks = masters_of(optimizer) is not None
    hooks = len(getattr(optimizer, "_optimizer_step_pre_hooks", ())) - our_hooks
    homes = (getattr(hook, "__module__", "") for hook in _global_optimizer_pre_hooks.values())
    must_write = must_write or hooks > 0 or any(not h.startswith("scalekeeper.") for h in homes)
    tracked = scaler._unscale(optimizer, must_write, max_norm=limit if limit < math.inf else None)
    if scaler._engine.stage(tracked.number) is Stage.ready:  # No rank has a gradient.
        return torch.zeros((), device=tracked.parameters[0].device)
    return tracked.grad_norm()


def _clip(
    parameters: list[torch.Tensor],
    max_norm: float,
    norm_type: float,
    scale: torch.Tensor | float = 1,
) -> torch.Tensor:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients, norm_type)
    norm = getattr(norm, "full_tensor", lambda: norm)() / scale
    if max_norm < math.inf:
        # A NaN norm would spread to the gradients of an optimizer that has passed its check.
        torch.nn.utils.clip_grads_with_norm_(
            parameters, max_norm, norm.nan_to_num(math.inf, math.inf)
        )
    return norm
