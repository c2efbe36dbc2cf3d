"""Where a model and an optimizer keep their parameters."""

import operator
from collections.abc import Iterator
from typing import Any

import torch

Group = dict[str, Any]


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def places_in(optimizer: torch.optim.Optimizer) -> Iterator[tuple[Group, int]]:
    for group in optimizer.param_groups:
        for n in range(len(group["params"])):
            yield group, n


def put_in_place(optimizer: torch.optim.Optimizer, group: Group, n: int, new: torch.Tensor) -> None:
    """Replaces a parameter. Its state goes along, to the new device and type, if it still fits."""
    old, group["params"][n] = group["params"][n], new
    state = optimizer.state.pop(old, None)
    if state is None or old.shape != new.shape or old.is_meta:
        return
    counts_on_device = group.get("fused") or group.get("capturable")

    def moved(key: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or (key == "step" and not counts_on_device):
            return value
        return value.to(
            new.device, new.dtype if key != "step" and value.dtype is old.dtype else None
        )

    optimizer.state[new] = {key: moved(key, value) for key, value in state.items()}


class ModelLinks:
    """Every reference from a module to a child or a parameter, to see quickly if one changed."""

    def __init__(self, model: torch.nn.Module) -> None:
        tables: list[Any] = [
            t for each in model.modules() for t in (each._modules, each._parameters)
        ]
        self._tables = [table for table in tables for _ in table.items()]
        self._keys = [key for table in tables for key, _ in table.items()]
        self._targets = [target for table in tables for _, target in table.items()]

    def hold(self) -> bool:
        try:
            found = map(operator.getitem, self._tables, self._keys)
            return all(map(operator.is_, found, self._targets))
        except KeyError:
            return False
