"""Keeps an optimizer's master weights and the model's fp16 parameters in step."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._devices import has_kernels, never_compiled
from .loans import Loans
from .overlaps import share_memory
from .places import Group, ModelLinks, parameters_of, places_in, put_in_place
from .stand_ins import original_of
from .sums import Sums, sums_for


def _refuse_copy() -> None:
    raise TypeError(
        "a copy of this optimizer would lose the link between its master weights and the model; "
        "copy or save its state_dict() instead"
    )


def _needs_master(parameter: torch.Tensor) -> bool:
    return parameter.dtype is torch.float16 and parameter.requires_grad


def _fits(half: torch.Tensor, master: torch.Tensor) -> bool:
    return half.device == master.device and half.shape == master.shape


class Masters:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.names: dict[int, str] = {}  # By the id of the model's parameter.
        self.loans = Loans()
        self._optimizer = weakref.proxy(optimizer)
        self._model = torch.nn.Module()
        self._links = ModelLinks(self._model)
        self._halves: list[torch.Tensor] = []
        self._masters: list[torch.Tensor] = []
        self._memory: tuple[list[int], ...] = ()  # Of the halves, as it was last followed.
        self._sharing_memory: list[torch.Tensor] = []
        self._others: list[torch.Tensor] = []  # The optimizer's parameters that are no masters.
        self._outdated = True
        self._sums = Sums()
        self._weights = _native.Gradients()
        self._checksums = _native.Checksums()
        self._stock_zero_grad = weakref.WeakMethod(optimizer.zero_grad)
        vars(optimizer).update(zero_grad=self._zero_grad, __getstate__=_refuse_copy)
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)
        optimizer.register_state_dict_post_hook(self._save)
        optimizer.register_load_state_dict_pre_hook(self._load)

    def serve(self, model: torch.nn.Module) -> None:
        self._model = model
        self._sums.end_pass()
        self._sums = sums_for(model)
        for half in self._halves:
            self._sums.add(half)
        self._rebind()
        self.follow_model()

    def leaves(self) -> list[torch.Tensor]:
        half_of = dict(zip(map(id, self._masters), self._halves, strict=True))
        return [half_of.get(id(each), each) for each in parameters_of(self._optimizer)]

    # Which parameters have masters.

    def follow_model(self) -> None:
        """Takes up parameters that were replaced, resized, moved, tied, added or unfrozen."""
        moved = self._memory_of_halves() != self._memory
        if not self._links.hold() or (moved and not all(map(_fits, self._halves, self._masters))):
            self._rebind()
        groups = self._optimizer.param_groups
        self._outdated |= self._weights.changed(groups) or any(map(_needs_master, self._others))
        if self._outdated:
            self._follow_optimizer()
        if moved or not self._memory:
            self._follow_memory()

    def _memory_of_halves(self) -> tuple[list[int], ...]:
        return tuple(list(map(ask, self._halves)) for ask in (torch.Tensor.data_ptr, torch.numel))

    def _follow_memory(self) -> None:
        for master in self._sharing_memory:
            master.data = master.detach().clone()
        pairs = list(zip(self._halves, self._masters, strict=True))
        self._sharing_memory = share_memory(pairs)
        if self._sharing_memory:
            # Of several that start at one address, the kernels take the first.
            pairs.sort(key=lambda pair: -pair[0].numel())
            self._halves, self._masters = map(list, zip(*pairs, strict=True))
            self._checksums.forget()
        self._memory = self._memory_of_halves()

    def _follow_optimizer(self) -> None:
        for group, n in places_in(self._optimizer):
            if _needs_master(parameter := group["params"][n]):
                self._adopt(group, n, parameter)
        parameters, leaves = parameters_of(self._optimizer), self.leaves()
        self._others = [each for each, leaf in zip(parameters, leaves, strict=True) if each is leaf]
        self.loans.arrange(parameters, leaves)
        self._weights.changed(self._optimizer.param_groups)
        self._outdated = False

    def _rebind(self) -> None:
        """A parameter that has left the model gives way to the one that now has its name."""
        by_name = dict(self._model.named_parameters(remove_duplicate=False))
        names = {id(parameter): name for name, parameter in reversed(by_name.items())}
        leaves = self.leaves()
        taken = set(map(id, leaves))
        for leaf, (group, n) in zip(leaves, places_in(self._optimizer), strict=True):
            held, name = group["params"][n], self.names.get(id(leaf), "")
            heir = leaf if id(leaf) in names else by_name.get(name, leaf)
            if heir is not leaf and id(heir) in taken:
                heir = leaf
            taken.add(id(heir))
            names.setdefault(id(heir), name)
            if heir is not leaf and heir.dtype is not torch.float16:
                self._disown(held)
                put_in_place(self._optimizer, group, n, heir)
            elif heir is not leaf or not _fits(leaf, held):
                self._adopt(group, n, heir)
        self.names, self._links = names, ModelLinks(self._model)

    def _adopt(self, group: Group, n: int, half: torch.Tensor) -> None:
        held = group["params"][n]
        master = torch.nn.Parameter(half.detach().to(torch.float32, copy=True))
        if self._disown(held) and held.shape == half.shape and not held.is_meta:
            master.detach().copy_(held.detach())  # Where they differ, the next step takes `half`.
        if half.is_cuda:
            has_kernels(half.device)  # A GPU is served once it has been probed.
        self._checksums.forget()
        self._sums.add(half)
        self._halves.append(half)
        self._masters.append(master)
        self._memory = ()
        put_in_place(self._optimizer, group, n, master)

    def _disown(self, master: torch.Tensor) -> bool:
        """Returns whether it was a master."""
        if master.dtype is not torch.float32:
            return False
        for n, each in enumerate(self._masters):
            if each is master:
                del self._halves[n], self._masters[n]
                return True
        return False

    # Gradients.

    def lend_gradients(
        self, engine_list: _native.Gradients | None = None, counted: bytes = b""
    ) -> None:
        self._sums.end_pass()
        self.loans.lend(engine_list, counted)

    @never_compiled
    def _zero_grad(self, set_to_none: bool = True) -> None:
        self._sums.end_pass()
        self.loans.take_back()
        self.follow_model()
        self._stock_zero_grad()(set_to_none)  # type: ignore[misc]
        for half in self._halves:
            if half.grad is not None:
                half.grad = None if set_to_none else original_of(half.grad).detach().zero_()

    # The optimizer's hooks.

    @never_compiled
    def _before_step(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.loans.lent:
            self.follow_model()
        if not self.loans.left_to_engine:
            self.lend_gradients()
        self._follow_parameters()
        if kwargs.get("closure") is not None:
            return args, kwargs | {"closure": self._around(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._around(args[1]), *args[2:]), kwargs
        return None

    def _around(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def evaluate() -> Any:
            self._write_parameters()
            loss = closure()
            self.lend_gradients()
            return loss

        return evaluate

    @never_compiled
    def _after_step(self, *_: Any) -> None:
        self._write_parameters()
        self.loans.take_back()

    @torch.no_grad()
    def _follow_parameters(self) -> None:
        """Takes up changes made from outside. Those made through `.data` leave no other trace."""
        for n in self._weights.collect_tensors(self._halves, self._masters):
            half, master = self._halves[n], self._masters[n]
            master.copy_(torch.where(master.to(half.dtype) == half, master, half))
        self._weights.run(_native.Pass.refresh, 1, self._checksums)

    @torch.no_grad()
    def _write_parameters(self) -> None:
        for n in self._weights.collect_tensors(self._halves, self._masters):
            self._halves[n].copy_(self._masters[n])
        self._weights.run(_native.Pass.write_back, 1, self._checksums)
        torch.autograd.graph.increment_version(self._halves)

    @torch.no_grad()
    def round_to_model(self) -> None:
        for half, master in zip(self._halves, self._masters, strict=True):
            master.copy_(half)

    def _save(self, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        self.follow_model()
        self._follow_parameters()
        ours = set(map(id, self._masters))
        state["master_weights"] = {
            position: parameter.detach()
            for position, parameter in enumerate(parameters_of(optimizer))
            if id(parameter) in ours
        }

    @torch.no_grad()
    def _load(self, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        self.follow_model()
        self._follow_parameters()
        saved = state.get("master_weights", {})
        for position, (group, n) in enumerate(places_in(optimizer)):
            if position in saved:
                if group["params"][n].dtype is torch.float16:  # Frozen for now.
                    self._adopt(group, n, group["params"][n])
                group["params"][n].copy_(saved[position])
        self._write_parameters()
