"""DeepSpeed's and Megatron's scalers behind GradScaler's methods, as their engines use them."""

import functools
import importlib.metadata
import runpy
import types
from typing import Any
from unittest import mock

import torch


def _parameters(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class DeepSpeed:
    """The DynamicLossScaler of ZeRO 1 to 3, with the defaults of DeepSpeed's config."""

    def __init__(self) -> None:
        from deepspeed.runtime.fp16 import loss_scaler

        # It asks for its rank, to know whether to log.
        loss_scaler.dist = types.SimpleNamespace(get_rank=lambda: 1)
        self.min_scale = 1
        self._overflow = False
        self._scaler = loss_scaler.DynamicLossScaler(
            init_scale=2**16,
            scale_window=1000,
            min_scale=self.min_scale,
            delayed_shift=2,
            consecutive_hysteresis=False,
        )

    def get_scale(self) -> float:
        return float(self._scaler.loss_scale)

    def scale(self, loss: torch.Tensor) -> Any:
        return loss * self.get_scale()

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        gradients = [parameter.grad for parameter in _parameters(optimizer)]
        self._overflow = any(type(self._scaler)._has_inf_or_nan(each) for each in gradients)
        if not self._overflow:
            torch._foreach_div_(gradients, self.get_scale())
            optimizer.step()

    def update(self) -> None:
        self._scaler.update_scale(self._overflow)

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self._scaler))  # DeepSpeed pickles the whole object.

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._scaler).update(state)


@functools.cache
def _megatron_scaler() -> Any:
    """Its file needs only PyTorch, while importing the package needs a particular version."""
    package = importlib.metadata.distribution("megatron-core")
    path = package.locate_file("megatron/core/optimizer/grad_scaler.py")
    return runpy.run_path(str(path))["DynamicGradScaler"]


class Megatron:
    """Megatron-Core's DynamicGradScaler, with the defaults of its optimizer config."""

    def __init__(self) -> None:
        self.min_scale = 1
        self._found_inf = torch.zeros(1)
        tensor = torch.tensor
        # It asks for its few numbers on a GPU.
        with mock.patch("torch.tensor", lambda data, dtype, device: tensor(data, dtype=dtype)):
            self._scaler = _megatron_scaler()(2**32, self.min_scale, 2.0, 0.5, 1000, 2)

    def get_scale(self) -> float:
        return float(self._scaler.scale)

    def scale(self, loss: torch.Tensor) -> Any:
        return loss * self._scaler.scale

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        gradients = [parameter.grad for parameter in _parameters(optimizer)]
        found_inf, inverse = self._found_inf.zero_(), self._scaler.inv_scale
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, inverse)
        if not found_inf.item():
            optimizer.step()

    def update(self) -> None:
        self._scaler.update(self._found_inf.item() > 0)

    def state_dict(self) -> Any:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with (
            mock.patch("torch.Tensor.cuda", lambda tensor, *_: tensor),
            mock.patch("torch.cuda.current_device"),
        ):
            self._scaler.load_state_dict(state)
