"""Takes back what a bad step did to running statistics, with no wait for the device."""

import itertools
from collections import defaultdict

import torch
from torch import nn

from .._devices import capturing
from .._reporting import logger
from ._copies import Group
from ._modules import Structure, join, named_modules
from ._tensors import FLOATS, PLAIN

# A larger buffer is usually a constant table. It is guarded once it has been seen to change.
SMALL = 1 << 16
# In the first step, larger ones are guarded too, up to this many values in all.
ON_TRIAL = 1 << 25
# A step that spoils a statistic is taken back whole, unless more than this many recent ones did.
# Sound data can do it at every step, and the other statistics must then still follow the training.
FEW = 4
DECAY = 0.97  # Of that count, in each step.

Slot = tuple[dict[str, torch.Tensor | None], str]  # A module's buffers, and a name among them.

LOST = (
    'the running statistic "%s" did not stay finite in %s, though the loss showed no fault, so the '
    "step's statistics were taken back. If that happens often, only such values are: they keep "
    "their last finite value, or 65504 after an overflow of fp16. To prevent that overflow, call "
    ".float() on the module before making the optimizer. This is said only once."
)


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


def has_statistics(model: nn.Module) -> bool:
    return bool(_slots_of(model))


def _is_plain(buffer: torch.Tensor | None) -> bool:
    return (
        type(buffer) in PLAIN
        and buffer is not None
        and buffer.layout is torch.strided
        and (buffer.dtype in FLOATS or buffer.dtype in (torch.int64, torch.int32, torch.bool))
        and not (buffer.is_meta or buffer.is_inference() or 0 in buffer.stride())
    )


def _zero_if_finite(loss: torch.Tensor) -> torch.Tensor:
    return getattr(loss, "_local_tensor", loss).detach().mul(0).sum()


def _may_be_true(flags: torch.Tensor) -> bool:
    """Without a wait for the GPU."""
    return flags.is_cuda or bool(flags.any())


def _any(flags: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    return torch.stack([each.to(device) for each in flags]).any()


def _large_ones(slots: list[Slot]) -> set[int]:
    """The smallest of the large buffers, as many as may be on trial."""
    buffers = ((n, owner[name]) for n, (owner, name) in enumerate(slots))
    sizes = sorted((b.numel(), n) for n, b in buffers if b is not None and _is_plain(b))
    large = [(size, number) for size, number in sizes if size > SMALL]
    totals = itertools.accumulate(size for size, _ in large)
    return {number for (_, number), total in zip(large, totals, strict=True) if total <= ON_TRIAL}


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._structure = Structure(model)
        self._slots = _slots_of(model)
        self._large: dict[int, tuple[int, int]] = {}  # By slot: the address and version last seen.
        self._changing: set[int] = set()
        self._on_trial = _large_ones(self._slots)
        self._guarded: list[Slot] = []
        self._addresses: list[int] = []
        self._layout: list[tuple[torch.Size, torch.dtype, torch.device]] = []
        self._groups: list[Group] = []
        self._called: set[int] = set()  # In this pass.
        self._updating: dict[int, bool] = {}  # By module.
        self._has_gradients = False  # This pass, or one that it continues.
        self._loss: torch.Tensor | None = None  # Zero, or NaN if one of this step was not finite.
        self._has_repeated = False  # This step has called a module twice before its first loss.
        self._habit = 0  # How many more steps have done so than not.
        self._versions: list[int] = []  # At the last save, if that is the habit.
        self._lately = torch.zeros(())  # The count of steps that spoiled a statistic.
        self._warned = False
        self._bind()

    def __bool__(self) -> bool:
        return bool(self._slots)

    def before_call(self, module: object, training: bool) -> None:
        """Saves the statistics at the start of a step. Without a call, the last step's end is that.

        Until a loss comes, a pass may lead to no step, like those of `update_bn`. So when the next
        one begins, what it left stays if it is finite, and is taken back otherwise.
        """
        if self._loss is not None:
            return
        again = id(module) in self._called and self._updates_statistics(module)
        with_gradients = torch.is_grad_enabled()
        if not (training or again):
            return
        if not self._called:
            self.save()
        elif again and self._continues_step():
            self._called = {id(module)}
        elif again or (with_gradients and not self._has_gradients):
            self.end_pass()
        if training:
            self._has_gradients |= with_gradients
            self._called.add(id(module))

    def _updates_statistics(self, module: object) -> bool:
        """Others, such as a shared activation, may well be called twice in a pass."""
        if id(module) not in self._updating:
            self._updating[id(module)] = not isinstance(module, nn.Module) or has_statistics(module)
        return self._updating[id(module)]

    def _continues_step(self) -> bool:
        """Where most steps make several passes, only a change from outside is worth a new save."""
        self._has_repeated |= self._has_gradients
        return self._has_gradients and self._habit > 0 and self._versions == self._read_versions()

    def _read_versions(self) -> list[int]:
        """PyTorch's norm layers update their floating-point buffers without a new version."""
        buffers = (owner.get(name) for owner, name in self._guarded if self._habit > 0)
        floats = (each for each in buffers if each is not None and each.is_floating_point())
        return [n for b in floats for n in (id(b), 0 if b.is_inference() else b._version)]

    def after_load(self) -> None:
        """Compiled code calls no hook, so no other save may come before the next step."""
        if self._loss is None and not self._called:
            self._follow()
            for group in self._groups:
                group.save_finite()

    def before_state_dict(self) -> None:
        """A loop that passes over a NaN loss by itself may save before it calls the model again."""
        if self._loss is None and self._called:
            self.end_pass()

    def note_loss(self, loss: torch.Tensor) -> None:
        if self._slots:
            zero = _zero_if_finite(loss)
            self._loss = zero if self._loss is None else self._loss + zero.to(self._loss.device)

    def save(self) -> None:
        self._follow_model()
        self._follow()
        for group in self._groups:
            group.save()
        self._versions = self._read_versions()

    def restart(self) -> None:
        self._called, self._has_gradients, self._loss = set(), False, None
        self.save()

    def end_pass(self, loss: torch.Tensor | None = None) -> None:
        """Of one that is no part of a step."""
        self._called, self._has_gradients = set(), False
        self._follow_model()
        self._settle(None if loss is None else ~_zero_if_finite(loss).isfinite())
        self._versions = self._read_versions()

    def end_step(self, had_bad_loss: bool = False) -> None:
        """`had_bad_loss` is for one that was not noted here, such as another rank's."""
        loss = torch.tensor(torch.nan) if had_bad_loss else self._loss
        self._habit += 1 if self._has_repeated else -1
        self._called, self._has_gradients = set(), False
        self._loss, self._has_repeated = None, False
        bad_loss = None if loss is None else ~loss.isfinite()
        ends_trial = bool(self._on_trial) and not capturing()
        if ends_trial:
            self._end_trial()
        spoiled = self._settle(bad_loss)
        if not (self._warned or capturing()):
            for group, values in spoiled.items():
                group.note_lost(values, bad_loss)
            self._warn_of_lost()
        if self._find_changing() or ends_trial:
            self._bind()

    def _end_trial(self) -> None:
        """By their values, as a write through `data` makes no new version. It waits for them."""
        self._follow()
        pairs = (zip(group.buffers, group.saved_parts, strict=True) for group in self._groups)
        saved = {buffer.data_ptr(): part for buffer, part in itertools.chain(*pairs)}
        while self._on_trial:
            owner, name = self._slots[number := self._on_trial.pop()]
            if (buffer := owner.get(name)) is None or not _is_plain(buffer):
                continue
            if not buffer.equal(saved.get(buffer.data_ptr(), buffer)):
                self._changing.add(number)

    def _settle(self, bad_loss: torch.Tensor | None) -> dict[Group, torch.Tensor]:
        """Saves the current values if they and the loss are sound, or else restores the saved ones.

        Returns the values that had ceased to be finite, in each group that may have some.
        """
        self._follow()
        found = ((group, group.read()) for group in self._groups)
        spoiled = {g: each for g, each in found if each is not None and _may_be_true(each)}
        faults = []
        self._lately.mul_(DECAY)
        if spoiled:
            for group, values in spoiled.items():
                group.mend(values)
            fault = _any([values.any() for values in spoiled.values()], self._lately.device)
            self._lately.add_(fault if bad_loss is None else fault > bad_loss.to(fault.device))
            faults.append(fault & (self._lately <= FEW))
        if bad_loss is not None and _may_be_true(bad_loss):
            faults.append(bad_loss)
        for group in self._groups:
            if faults:
                bad = _any(faults, group.saved.device)
                torch.where(bad, group.saved, group.current, out=group.saved)
                torch._foreach_copy_(group.buffers, group.saved_parts)
            else:
                group.saved.copy_(group.current)
        return spoiled

    def _warn_of_lost(self) -> None:
        """Only the warning itself waits for the device."""
        if (group := next((each for each in self._groups if each.any_lost), None)) is None:
            return
        self._warned = True
        parts = zip(group.buffers, group.lost_parts, strict=True)
        address = next(buffer.data_ptr() for buffer, lost in parts if lost.any())
        owner, key = self._guarded[self._addresses.index(address)]
        name = next((n for n, each in named_modules(self._model) if each._buffers is owner), "")
        logger.warning(LOST, join(name, key), group.saved.dtype)

    def _follow_model(self) -> None:
        """Modules and buffers may be added, replaced or removed at any time."""
        if not self._structure.has_changed():
            return
        changing = {(id(self._slots[n][0]), self._slots[n][1]) for n in self._changing}
        self._structure, self._slots = Structure(self._model), _slots_of(self._model)
        self._updating.clear()
        keys = ((id(owner), name) for owner, name in self._slots)
        self._changing = {number for number, key in enumerate(keys) if key in changing}
        self._on_trial = _large_ones(self._slots)
        self._bind()
        self.save()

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
        guarded, self._large = [], {}
        buffers: dict[tuple[int, str], torch.Tensor] = {}
        for number, (owner, name) in enumerate(self._slots):
            buffer = owner.get(name)
            if buffer is not None and _is_plain(buffer):
                if buffer.numel() > SMALL and number not in self._changing | self._on_trial:
                    self._large[number] = id(buffer), buffer._version
                    continue
                # Through `data`, a write does not spoil a graph that saved the buffer.
                buffers[id(owner), name] = buffer.data
            guarded.append((owner, name))
        by_kind: dict[object, dict[tuple[int, str], torch.Tensor]] = defaultdict(dict)
        for key, buffer in buffers.items():
            by_kind[buffer.dtype, buffer.device][key] = buffer
        layout = [(each.shape, each.dtype, each.device) for each in buffers.values()]
        if layout == self._layout:
            for group, members in zip(self._groups, by_kind.values(), strict=True):
                group.follow(members)
        else:
            earlier = {key: part for group in self._groups for key, part in group.by_key().items()}
            self._groups = [Group(members, earlier) for members in by_kind.values()]
            self._layout = layout
            self._lately = self._lately.to(layout[0][2] if layout else "cpu")
        self._guarded = guarded
        self._addresses = self._current_addresses()
