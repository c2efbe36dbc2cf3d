"""fp32 master weights for fp16 parameters."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ._gradients import Gradients, Sources
from ._native import Pass
from ._shards import mesh_of
from ._sums import Sums, sums_for

ATTRIBUTE = "_scalekeeper_masters"
Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)


def use_master_weights(optimizer: Optimizer, model: torch.nn.Module) -> Optimizer:
    """Makes `optimizer` step fp32 copies of its fp16 parameters, and returns it.

    Micro-batches are then summed in fp32. Under DDP, `model` is the DistributedDataParallel module.
    """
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


def masters_of(optimizer: torch.optim.Optimizer) -> "Masters | None":
    return getattr(optimizer, ATTRIBUTE, None)


def _places(optimizer: torch.optim.Optimizer) -> Iterator[tuple[list[torch.Tensor], int]]:
    for group in optimizer.param_groups:
        for n in range(len(group["params"])):
            yield group["params"], n


def _refuse_copy() -> None:
    raise TypeError(
        "a copy of this optimizer would lose the link between its master weights and the model; "
        "copy or save its state_dict() instead"
    )


class Masters:
    """The model keeps the gradients, and lends them to the masters for each step."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.names: dict[int, str] = {}
        self._optimizer = weakref.proxy(optimizer)
        self._halves: list[torch.Tensor] = []
        self._masters: list[torch.Tensor] = []
        self._sums = Sums()
        self._weights = Gradients()
        self._buffers: dict[int, torch.Tensor] = {}
        self._lent = self._lent_lazily = False
        self._stock_zero_grad = weakref.WeakMethod(optimizer.zero_grad)
        vars(optimizer).update(zero_grad=self._zero_grad, __getstate__=_refuse_copy)
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)
        optimizer.register_state_dict_post_hook(self._save)
        optimizer.register_load_state_dict_pre_hook(self._load)

    def serve(self, model: torch.nn.Module) -> None:
        self.names |= {id(parameter): name for name, parameter in model.named_parameters()}
        self._sums.end_pass()
        self._sums = sums_for(model)
        for half in self._halves:
            self._sums.add(half)
        self._adopt_the_trainable()

    def _adopt_the_trainable(self) -> None:
        fp16 = torch.float16
        for group in self._optimizer.param_groups:
            for n, parameter in enumerate(group["params"]):
                if parameter.dtype is fp16 and parameter.requires_grad:
                    group["params"][n] = self._adopt(parameter)

    def _adopt(self, half: torch.Tensor) -> torch.Tensor:
        master, state = torch.nn.Parameter(half.detach().float()), self._optimizer.state
        if half in state:
            state[master] = {
                key: value.float() if getattr(value, "dtype", None) is torch.float16 else value
                for key, value in state.pop(half).items()
            }
        self._sums.add(half)
        self.names[id(master)] = self.names.get(id(half), "")
        self._halves.append(half)
        self._masters.append(master)
        return master

    def lend_gradients(self, lazily: bool = False) -> Sources:
        """`lazily`, fp16 ones are left for the caller to convert, in its pass over them."""
        self._sums.end_pass()
        self._adopt_the_trainable()  # Some may have been added or unfrozen.
        self._lent, self._lent_lazily = True, lazily
        sources, buffers, fp16 = {}, self._buffers, torch.float16
        for half, master in zip(self._halves, self._masters, strict=True):
            gradient = half.grad
            if gradient is None:
                pass
            elif gradient.is_sparse:
                gradient = half.grad = gradient.float()
            elif lazily and gradient.dtype is fp16:
                sources[key := id(master)] = gradient
                if (gradient := buffers.get(key)) is None:
                    gradient = buffers[key] = torch.empty_like(master)
            elif gradient.dtype is fp16 or gradient.stride() != master.stride():
                gradient = half.grad = torch.empty_like(master).copy_(gradient)
            master.grad = gradient
        return sources

    def return_gradients(self) -> None:
        if self._lent:
            for master in self._masters:
                master.grad = None
        self._lent = self._lent_lazily = False

    def _zero_grad(self, set_to_none: bool = True) -> None:
        self._sums.end_pass()
        self.return_gradients()
        self._stock_zero_grad()(set_to_none)  # type: ignore[misc]
        for half in self._halves:
            if half.grad is not None:
                half.grad = None if set_to_none else half.grad.detach().zero_()

    def _before_step(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._lent_lazily:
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

    def _after_step(self, *_: Any) -> None:
        self._write_parameters()
        self.return_gradients()

    @torch.no_grad()
    def _follow_parameters(self) -> None:
        """Takes up changes made from outside. Those made through `.data` leave no other trace."""
        for n in self._weights.native.collect_pairs(self._halves, self._masters):
            half, master = self._halves[n], self._masters[n]
            master.copy_(torch.where(master.half() == half, master, half))
        self._weights.run(Pass.refresh, 1)

    @torch.no_grad()
    def _write_parameters(self) -> None:
        if self._halves:
            torch._foreach_copy_(self._halves, self._masters)

    def _save(self, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        self._follow_parameters()
        ours = set(map(id, self._masters))
        state["master_weights"] = {
            position: parameters[n].detach()
            for position, (parameters, n) in enumerate(_places(optimizer))
            if id(parameters[n]) in ours
        }

    @torch.no_grad()
    def _load(self, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        self._adopt_the_trainable()
        self._follow_parameters()
        saved = state.get("master_weights", {})
        for position, (parameters, n) in enumerate(_places(optimizer)):
            if position in saved:
                if parameters[n].dtype is torch.float16:  # Frozen for now.
                    parameters[n] = self._adopt(parameters[n])
                parameters[n].copy_(saved[position])
        self._write_parameters()


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextlib.contextmanager
def gradients_lent(optimizer: torch.optim.Optimizer) -> Iterator[list[torch.Tensor]]:
    """The optimizer's parameters, holding their gradients."""
    if (masters := masters_of(optimizer)) is not None:
        masters.lend_gradients()
    yield parameters_of(optimizer)
    if masters is not None:
        masters.return_gradients()
