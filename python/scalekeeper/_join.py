"""Lets a scaler take part in DDP's `Join`."""

from typing import Any

import torch.distributed as dist
from torch.distributed.algorithms import Joinable, JoinHook


class CatchUp(JoinHook):
    """When the inputs have run out everywhere, all ranks take the state of the last to finish."""

    def __init__(self, scaler: Any) -> None:
        self._scaler = scaler

    def post_hook(self, is_last_joiner: bool) -> None:
        scaler, group = self._scaler, self._scaler.join_process_group
        states: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(states, scaler.state_dict() if is_last_joiner else None, group)
        scaler.load_state_dict(next(state for state in states if state is not None))
        Joinable.__init__(scaler)
