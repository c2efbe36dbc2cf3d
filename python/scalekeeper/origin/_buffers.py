"""Takes back what a bad step did to running statistics, with no wait for the device."""

from collections import defaultdict

import torch
from torch import nn

from ._tensors import FLOATS, PLAIN

# A larger buffer is usually a constant table. It is guarded once it has been seen to change.
SMALL = 1 << 16

Slot = tuple[dict[str, torch.Tensor | None], str]  # A module's buffers, and a name among them.


def _slots_of(model: nn.Module) -> list[Slot]:
    """The saved buffers of each module that has a floating-point one, counters included."""
    slots = []
    for module in model.modules():
        saved = {
            name: buffer
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        }
        if any(buffer.dtype in FLOATS for buffer in saved.values()):
            slots += [(module._buffers, name) for name in saved]
    return slots


def _is_plain(buffer: torch.Tensor | None) -> bool:
    return (
        type(buffer) in PLAIN
        and buffer is not None
        and buffer.layout is torch.strided
        and (buffer.dtype in FLOATS or buffer.dtype in (torch.int64, torch.int32, torch.bool))
        and not (buffer.is_meta or buffer.is_inference() or 0 in buffer.stride())
    )


class _Group:
    """Buffers of one type and device, with flat copies, so that a few kernels serve them all."""

    def __init__(self, buffers: list[torch.Tensor]) -> None:
        self.buffers = buffers
        sizes = [each.numel() for each in buffers]
        self.saved, self.current = (buffers[0].new_empty(sum(sizes)) for _ in range(2))
        self.saved_parts, self.current_parts = (
            [part.view(each.shape) for part, each in zip(flat.split(sizes), buffers, strict=True)]
            for flat in (self.saved, self.current)
        )

    def save(self) -> None:
        torch._foreach_copy_(self.saved_parts, self.buffers)


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self._slots = _slots_of(model)
        self._large: dict[int, tuple[int, int]] = {}  # By slot: the address and version last seen.
        self._changing: set[int] = set()
        self._guarded: list[Slot] = []
        self._addresses: list[int] = []
        self._layout: list[tuple[torch.Size, torch.dtype, torch.device]] = []
        self._groups: list[_Group] = []
        self._saved_for_this_step = False
        self._bind()

    def __bool__(self) -> bool:
        return bool(self._slots)

    def begin_step(self) -> None:
        """Before the step's first forward pass. Without it, the last step's end is the start."""
        if not self._saved_for_this_step:
            self.save()
            self._saved_for_this_step = True

    def save(self) -> None:
        self._follow()
        for group in self._groups:
            group.save()

    def end_step(self, loss: torch.Tensor | None) -> None:
        """`loss` is one number, which is finite if the step's losses were."""
        self._follow()
        faults = [] if loss is None else [~loss.isfinite().all()]
        for group in self._groups:
            torch._foreach_copy_(group.current_parts, group.buffers)
            if group.current.is_floating_point():
                faults.append((group.saved.isfinite() > group.current.isfinite()).any())
        for group in self._groups if faults else ():
            bad = torch.stack([each.to(group.saved.device) for each in faults]).any()
            torch.where(bad, group.saved, group.current, out=group.saved)
            if bad.is_cuda or bad:
                torch._foreach_copy_(group.buffers, group.saved_parts)
        self._saved_for_this_step = False
        if self._find_changing():
            self._bind()

    def _current_addresses(self) -> list[int]:
        buffers = (owner.get(name) for owner, name in self._guarded)
        return [
            each.data_ptr() if type(each) in PLAIN and each is not None else 0 for each in buffers
        ]

    def _follow(self) -> None:
        """A buffer may be replaced in each step, or move with its model."""
        if self._current_addresses() != self._addresses:
            self._bind()

    def _find_changing(self) -> bool:
        before = len(self._changing)
        for number, seen in self._large.items():
            owner, name = self._slots[number]
            buffer = owner.get(name)
            if buffer is None or not _is_plain(buffer) or (id(buffer), buffer._version) != seen:
                self._changing.add(number)
        return len(self._changing) > before

    @torch.inference_mode(False)
    def _bind(self) -> None:
        guarded, buffers, self._large = [], [], {}
        for number, (owner, name) in enumerate(self._slots):
            buffer = owner.get(name)
            usable = buffer is not None and _is_plain(buffer)
            if buffer is not None and usable:
                if buffer.numel() > SMALL and number not in self._changing:
                    self._large[number] = id(buffer), buffer._version
                    continue
                # Through `data`, a write does not spoil a graph that saved the buffer.
                buffers.append(buffer.data)
            guarded.append((owner, name))
        by_kind = defaultdict(list)
        for buffer in buffers:
            by_kind[buffer.dtype, buffer.device].append(buffer)
        layout = [(each.shape, each.dtype, each.device) for each in buffers]
        if layout == self._layout:
            for group, members in zip(self._groups, by_kind.values(), strict=True):
                group.buffers = members
        else:
            groups = [_Group(members) for members in by_kind.values()]
            for group in groups:
                group.save()
            self._groups, self._layout = groups, layout
        self._guarded = guarded
        self._addresses = self._current_addresses()
