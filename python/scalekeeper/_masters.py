"""fp32 master weights for fp16 parameters."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

ATTRIBUTE = "_scalekeeper_masters"
Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)


def use_master_weights(optimizer: Optimizer, model: torch.nn.Module) -> Optimizer:
    """Makes `optimizer` step fp32 copies of its fp16 parameters, and returns it.

    After each backward pass their gradients are added to those of the copies, in fp32, and
    `parameter.grad` is None again. So clip with `GradScaler(max_norm=...)`. Under DDP, `model` is
    the DistributedDataParallel module.
    """
    if not hasattr(optimizer, ATTRIBUTE):
        setattr(optimizer, ATTRIBUTE, Masters(optimizer, model))
    return optimizer


def masters_of(optimizer: torch.optim.Optimizer) -> "Masters | None":
    return getattr(optimizer, ATTRIBUTE, None)


class Masters:
    def __init__(self, optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
        self.names: dict[int, str] = {}
        self._halves: list[torch.Tensor] = []
        self._masters: list[torch.Tensor] = []
        self._buffers: dict[int, torch.Tensor] = {}
        self._ddp = next(
            (m for m in model.modules() if isinstance(m, DistributedDataParallel)), None
        )
        self._queued_for = -1
        self._unsynced = False
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        for group in optimizer.param_groups:
            for n, parameter in enumerate(group["params"]):
                if parameter.dtype is torch.float16 and parameter.requires_grad:
                    group["params"][n] = self._adopt(parameter, optimizer)
                self.names[id(group["params"][n])] = names.get(id(parameter), "")
        optimizer.register_step_pre_hook(lambda *_: self._follow_parameters())
        optimizer.register_step_post_hook(lambda *_: self._write_parameters())
        optimizer.register_state_dict_post_hook(self._save)
        optimizer.register_load_state_dict_pre_hook(self._load)
        self._versions = [half._version for half in self._halves]

    def _adopt(self, half: torch.Tensor, optimizer: torch.optim.Optimizer) -> torch.Tensor:
        master = torch.nn.Parameter(half.detach().float())
        if half in optimizer.state:
            optimizer.state[master] = {
                key: value.float() if getattr(value, "dtype", None) is torch.float16 else value
                for key, value in optimizer.state.pop(half).items()
            }
        half.register_post_accumulate_grad_hook(self._on_gradient)
        self._halves.append(half)
        self._masters.append(master)
        return master

    def _on_gradient(self, _: torch.Tensor) -> None:
        backward_pass = torch._C._current_graph_task_id()
        if self._queued_for != backward_pass:
            self._queued_for = backward_pass
            # Queued twice, to come after the callback in which DDP finishes its all-reduce.
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: engine.queue_callback(self._gather))

    @torch.no_grad()
    def _gather(self) -> None:
        # A checkpointed segment's own backward pass ends while DDP still needs its gradients.
        if torch._C._current_autograd_node() is not None and self._ddp is not None:
            return
        if self._ddp is not None and not self._ddp.require_forward_param_sync:
            self._unsynced = True
        for n, (half, master) in enumerate(zip(self._halves, self._masters, strict=True)):
            gradient, half.grad = half.grad, None
            if gradient is None:
                continue
            if master.grad is not None:
                master.grad += gradient
            elif gradient.is_sparse:
                master.grad = gradient.float()
            else:
                if n not in self._buffers:
                    self._buffers[n] = torch.empty_like(master)
                master.grad = self._buffers[n].copy_(gradient)

    def finish_accumulating(self) -> None:
        """Under `no_sync()`, gradients were moved here before DDP could average them."""
        self._gather()
        if self._ddp is not None and self._unsynced:
            group = self._ddp.process_group
            for master in self._masters:
                if master.grad is None:
                    master.grad = torch.zeros_like(master)
                dist.all_reduce(master.grad.div_(group.size()), group=group)
        self._unsynced = False

    def clear_gradients(self) -> None:
        """`model.zero_grad()` cannot reach them."""
        for master in self._masters:
            master.grad = None

    @torch.no_grad()
    def _follow_parameters(self) -> None:
        """Takes up changes made from outside, such as by `load_state_dict`."""
        for half, master, version in zip(self._halves, self._masters, self._versions, strict=True):
            if half._version != version:
                master.copy_(torch.where(master.half() == half, master, half))

    @torch.no_grad()
    def _write_parameters(self) -> None:
        if self._halves:
            torch._foreach_copy_(self._halves, self._masters)
        self._versions = [half._version for half in self._halves]

    def _save(self, _: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        self._follow_parameters()
        state["master_weights"] = [master.detach() for master in self._masters]

    @torch.no_grad()
    def _load(self, _: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        if "master_weights" in state:
            for master, saved in zip(self._masters, state["master_weights"], strict=True):
                master.copy_(saved)
            self._write_parameters()
