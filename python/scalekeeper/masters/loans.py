"""The model keeps the gradients, and lends them to the masters for each step."""

import torch

from .. import _native
from .buffers import Buffers
from .stand_ins import latest_of, make_stand_in, mark_used


class Loans:
    def __init__(self) -> None:
        self.lent = False
        self.left_to_engine = False  # It writes some of the masters' gradients, in its check.
        self.replayed = False  # The gradients may come from a CUDA graph.
        self._lent_directly: list[torch.Tensor] = []  # Masters that hold the model's own gradient.
        self.arrange([], [])

    def arrange(self, parameters: list[torch.Tensor], leaves: list[torch.Tensor]) -> None:
        """The optimizer's parameters, and for each the model's: itself, unless it is a master."""
        self._parameters, self._leaves = parameters, leaves
        self._positions = [n for n, each in enumerate(parameters) if each is not leaves[n]]
        self._masters = [parameters[n] for n in self._positions]
        self._buffers: Buffers | None = None

    def lend(self, engine_list: _native.Gradients | None = None, counted: bytes = b"") -> None:
        """Given the engine's list, fp16 gradients are left for its pass over them to convert."""
        is_new_step = not self.lent
        self.lent, self.left_to_engine = True, engine_list is not None
        positions = self._positions
        if engine_list is not None and (buffers := self._free_buffers(is_new_step)) is not None:
            positions = engine_list.lend(
                self._leaves, self._parameters, buffers.by_position, counted
            )
        for n in positions:
            half, master = self._leaves[n], self._parameters[n]
            if (gradient := half.grad) is not None:
                if gradient.dtype is not torch.float16 and is_new_step:
                    gradient = half.grad = latest_of(gradient, self.replayed)
                if gradient.is_sparse:
                    gradient = half.grad = gradient.float()
                elif gradient.dtype is not torch.float32 or gradient.stride() != master.stride():
                    gradient = make_stand_in(half, master)
                self._lent_directly.append(master)
            master.grad = gradient

    def _free_buffers(self, is_new_step: bool) -> Buffers | None:
        """None for as long as no gradient has been in fp16."""
        # A CUDA graph goes on writing to the buffers that it captured.
        if self._buffers and is_new_step and not self.replayed and self._buffers.are_kept():
            self._buffers = None
        if self._buffers is None:
            gradients = (self._leaves[n].grad for n in self._positions)
            if any(each is not None and each.dtype is torch.float16 for each in gradients):
                self._buffers = Buffers(self._parameters, self._positions)
        return self._buffers

    def take_back(self) -> None:
        if self.lent:
            for master in self._lent_directly:
                if (gradient := master.grad) is not None:
                    mark_used(gradient)
            for master in self._masters:
                master.grad = None
            self._lent_directly.clear()
        self.lent = self.left_to_engine = False
