"""DDP's PowerSGD hooks carry a part of each step's scaled gradients into the next step."""

from typing import Any

from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState


def states_of(ddp_modules: list[Any]) -> list[PowerSGDState]:
    hooks = (hook for module in ddp_modules for hook in module._comm_hooks)
    return [state for _, state in hooks if isinstance(state, PowerSGDState)]


def follow_scale(state: PowerSGDState, ratio: float) -> None:
    """Also takes out what an overflow left, which would make every later step overflow too."""
    for error in state.error_dict.values():
        error.nan_to_num_(0, 0, 0).mul_(ratio)
    for bucket, basis in list(state.q_memory_dict.items()):
        if not basis.isfinite().all():  # It was all-reduced, so the ranks agree.
            del state.p_memory_dict[bucket], state.q_memory_dict[bucket]
