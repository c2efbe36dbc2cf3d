"""Lets a scaler take part in DDP's `Join`, in which ranks run out of inputs one by one."""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms import JoinHook


class CatchUp(JoinHook):
    """When the inputs have run out everywhere, all ranks take the state of the last to finish."""

    def __init__(self, scaler: Any, joinable: Any, inner: JoinHook) -> None:
        self._scaler, self._joinable, self._inner = scaler, joinable, inner

    def main_hook(self) -> None:
        self._inner.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._inner.post_hook(is_last_joiner)
        group, device = self._joinable.join_process_group, self._joinable.join_device
        last = torch.tensor(dist.get_rank() if is_last_joiner else -1, device=device)
        dist.all_reduce(last, dist.ReduceOp.MAX, group)
        state = [self._scaler.state_dict()]
        dist.broadcast_object_list(state, int(last), group, device)
        self._scaler.load_state_dict(state[0])
        # DDP has made the weights equal, but not the digits that only the masters have.
        for tracked in self._scaler._optimizers.values():
            if tracked.masters is not None:
                tracked.masters.round_to_model()
        self._scaler._joins.finished[self._joinable] = self._joinable._join_config


class ModelsJoinHook:
    """Stands in for a DDP module's `join_hook`, so that `Join([model])` includes the scaler."""

    def __init__(self, scaler: Any, ddp: Any) -> None:
        self._scaler, self._ddp = weakref.ref(scaler), weakref.ref(ddp)
        self._earlier = vars(ddp).get("join_hook")  # Another scaler's.

    def __call__(self, **options: Any) -> JoinHook:
        ddp: Any = self._ddp()
        hook: JoinHook = (self._earlier or self._stock())(**options)
        return hook if (scaler := self._scaler()) is None else CatchUp(scaler, ddp, hook)

    def _stock(self) -> Any:
        ddp: Any = self._ddp()
        return functools.partial(type(ddp).join_hook, ddp)

    def __reduce__(self) -> Any:
        """A copy of the model has no scaler."""
        return self._stock().__reduce__()


class Joins:
    """Knows whether the scaler or its model is inside a `Join`, which never says that it ended."""

    def __init__(self, scaler: Any, ddp_modules: list[Any]) -> None:
        self._joinables = [weakref.ref(each) for each in (scaler, *ddp_modules)]
        self.finished = weakref.WeakKeyDictionary[Any, Any]()
        for ddp in ddp_modules:
            vars(ddp)["join_hook"] = ModelsJoinHook(scaler, ddp)

    @property
    def under_way(self) -> bool:
        for reference in self._joinables:
            joinable: Any = reference()
            config = joinable._join_config
            if config.enable and self.finished.get(joinable) is not config:
                return True
        return False
