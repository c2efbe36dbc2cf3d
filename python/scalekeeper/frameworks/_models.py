"""Which models a framework's scaler watches."""

import gc
from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from ..masters import leaves_of
from ..origin._buffers import has_statistics
from ..origin._modules import all_modules


class Models(nn.ModuleDict):
    """Several, as the scaler's one. The others do not change the names within the trained ones."""

    def __init__(self, trained: Sequence[nn.Module], others: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self._modules.update({str(n) if len(trained) > 1 else "": m for n, m in enumerate(trained)})
        self._modules.update({f"other_{n}": model for n, model in enumerate(others)})
        self._trained = list(trained)

    @property
    def training(self) -> bool:
        return any(model.training for model in self._trained)

    @training.setter
    def training(self, _: bool) -> None:
        """Each model keeps its own mode."""


def trained_among(models: list[nn.Module], optimizers: list[Optimizer]) -> list[nn.Module]:
    trained = {id(leaf) for optimizer in optimizers for leaf in leaves_of(optimizer)}
    return _outermost([each for each in models if not trained.isdisjoint(_parameter_ids(each))])


def others_than(
    trained: list[nn.Module], prepared: list[nn.Module], optimizers: list[Optimizer]
) -> list[nn.Module]:
    """The other models whose statistics a bad batch could reach."""
    live = (m for m in prepared if m.training or any(p.requires_grad for p in m.parameters()))
    known = {module for model in trained for module in model.modules()}
    candidates = [*find_unprepared(trained, optimizers), *live] if optimizers else []
    return _outermost(
        [m for m in candidates if known.isdisjoint(m.modules()) and has_statistics(m)]
    )


def find_unprepared(known: list[nn.Module], optimizers: list[Optimizer]) -> list[nn.Module]:
    """A parameter does not know its module, so this searches the heap, and only if it must."""
    covered = {number for model in known for number in _parameter_ids(model)}
    leaves = (id(leaf) for optimizer in optimizers for leaf in leaves_of(optimizer))
    places = {number: n for n, number in enumerate(leaves) if number not in covered}
    if not places:
        return []
    gc.collect()  # So that every rank finds the same.
    found = []
    for model in all_modules():
        numbers = _parameter_ids(model)
        own = sorted(places[number] for number in numbers if number in places)
        if own and covered.isdisjoint(numbers) and type(model) is not Models:
            found.append((own, model))
    return _outermost([model for _, model in sorted(found, key=lambda pair: pair[0])])


def _parameter_ids(model: nn.Module) -> set[int]:
    return set(map(id, model.parameters()))


def _outermost(models: list[nn.Module]) -> list[nn.Module]:
    inner = {module for each in models for module in each.modules() if module is not each}
    return [each for each in dict.fromkeys(models) if each not in inner]
