"""Memory for the masters' gradients, which is used again unless somebody has kept a part of it."""

import sys

import torch

ALIGNMENT = 16  # Values in a cache line.


class Buffers:
    def __init__(self, parameters: list[torch.Tensor], positions: list[int]) -> None:
        """One for the master at each of these positions, laid out as that is."""
        self.by_position: list[torch.Tensor | None] = [None] * len(parameters)
        self._storages: list[torch.UntypedStorage] = []
        for device in {parameters[n].device for n in positions}:
            here = [n for n in positions if parameters[n].device == device]
            self._allocate(
                {n: torch.empty_like(parameters[n], device="meta") for n in here}, device
            )
        self._views = [self.by_position[n] for n in positions]
        self._own_references = self._references()

    def _allocate(self, layouts: dict[int, torch.Tensor], device: torch.device) -> None:
        sizes = [each.numel() + -each.numel() % ALIGNMENT for each in layouts.values()]
        with torch.inference_mode(False):
            memory = torch.empty(sum(sizes), dtype=torch.float32, device=device)
            for (n, like), part in zip(layouts.items(), memory.split(sizes), strict=True):
                self.by_position[n] = part.as_strided(like.shape, like.stride()).data
        self._storages.append(memory.untyped_storage())

    def _references(self) -> list[int]:
        """To the buffers themselves, and from any tensor to their memory."""
        users = [torch._C._storage_Use_Count(each._cdata) for each in self._storages]
        return [sum(map(sys.getrefcount, self._views)), *users]

    def are_kept(self) -> bool:
        """As by an optimizer that has the last step's gradient in its state."""
        return self._references() != self._own_references
