"""The scale as a tensor."""

import torch

from ._devices import HOST, capturing, gpu_device
from ._engine import Engine


class ScaleTensors:
    """One for each device, for good, and rewritten in place without autograd's knowledge.

    So a CUDA graph, or a backward pass that comes after an update, uses the scale of its own step.
    The engine writes the one on the GPU that holds its state. The others follow it at each use.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tensors: dict[torch.device, torch.Tensor] = {}
        self._versions: dict[torch.device, int] = {}
        self._values: dict[torch.device, float] = {}  # As last written from the host.

    def on(self, device: torch.device) -> torch.Tensor:
        if (tensor := self._tensors.get(device)) is None:
            if capturing():
                raise RuntimeError("run a step with the GradScaler before capturing a CUDA graph")
            with torch.inference_mode(False):
                tensor = torch.empty((), dtype=torch.float32, device=device)
            self._versions[device] = tensor._version
            self._tensors[device] = tensor
        self._refresh(device, tensor)
        return tensor

    def refresh(self) -> None:
        for device, tensor in self._tensors.items():
            if device != HOST or self._engine.gpu is None:  # That one would have to wait.
                self._refresh(device, tensor)

    def _refresh(self, device: torch.device, tensor: torch.Tensor) -> None:
        if (gpu := self._engine.gpu) is not None:
            if device != (home := gpu_device(gpu)):
                tensor.data.copy_(self._tensors[home])
        elif self._values.get(device) != (scale := self._engine.scale):
            tensor.data.fill_(scale)
            self._values[device] = scale

    def take_edit(self) -> float | None:
        """What somebody has written into one of them since the last call."""
        for device, tensor in self._tensors.items():
            if tensor._version != self._versions[device]:
                self._values.pop(device, None)
                self._versions[device] = tensor._version
                return tensor.item()
        return None
