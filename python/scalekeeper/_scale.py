"""The scale as a tensor."""

import torch

HOST = torch.device("cpu")


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class ScaleTensors:
    """One for each device, for good, and rewritten in place without autograd's knowledge.

    So a CUDA graph, or a backward pass that comes after an update, uses the scale of its own step.
    """

    def __init__(self, value: float) -> None:
        self._value: float | None = value  # None while a GPU writes its own tensor.
        self._tensors: dict[torch.device, torch.Tensor] = {}
        self._versions: dict[torch.device, int] = {}
        self._writer = HOST

    def on(self, device: torch.device) -> torch.Tensor:
        tensor = self._tensors.get(device)
        if tensor is None:
            if capturing():
                raise RuntimeError("run a step with the GradScaler before capturing a CUDA graph")
            with torch.inference_mode(False):
                tensor = self._tensors[device] = torch.empty((), dtype=torch.float32, device=device)
            self._versions[device] = tensor._version
            self._write(tensor)
        return tensor

    def set(self, value: float) -> None:
        if value != self._value:
            self._value = value
            for tensor in self._tensors.values():
                self._write(tensor)

    def spread_from(self, writer: torch.device) -> None:
        """That device has written its tensor. The host's would have to wait, and is dropped."""
        self._value, self._writer = None, writer
        for device in [each for each in self._tensors if each != writer]:
            if device == HOST:
                del self._tensors[device], self._versions[device]
            else:
                self._write(self._tensors[device])

    def _write(self, tensor: torch.Tensor) -> None:
        if self._value is None:
            tensor.data.copy_(self._tensors[self._writer])
        else:
            tensor.data.fill_(self._value)

    def take_edit(self) -> float | None:
        """What somebody has written into one of them since the last call."""
        for device, tensor in self._tensors.items():
            if tensor._version != self._versions[device]:
                self._versions[device], self._value = tensor._version, float("nan")
                return tensor.item()
        return None
