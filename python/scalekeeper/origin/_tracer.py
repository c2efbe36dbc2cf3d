"""Follows each Inf and NaN from the operation that made it to wherever it goes.

Every operation's results are measured. A result that is not finite takes over the taint of its
worst input or, if its inputs were finite, gets a new one. So a value that is absorbed is never
blamed.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils import _python_dispatch as dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from .._devices import capturing
from ._calls import callers
from ._modules import join
from ._operations import Call, Traits, outputs_of, traits_of
from ._origin import Kind, Origin
from ._places import Places, in_backward
from ._state import RandomState
from ._taints import Copies, Standing, Taint, Taints
from ._tensors import Faults, faults_in, is_measurable, local_part, measurable, storage_id

T = TypeVar("T")
DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class Refused(RuntimeError):
    """The pass communicates, and other ranks are not running it."""


class Tracer(dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, model: nn.Module, *, on_trial: bool = False, may_communicate: bool = True
    ) -> None:
        """A pass `on_trial` is none of the user's own: its writes to weights can be undone."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.communicated = False
        self._in_call_without_gradients = False  # An outermost one, which no replay would repeat.
        self.error: Exception | None = None  # After one, nothing more is measured.
        self.latest_in_backward: Taint | None = None
        self._first_sent: Taint | None = None  # In a reduction of gradients.
        self._received: set[int] = set()  # The storages that collectives write.
        self._may_communicate = may_communicate
        self._running = False
        self._places = Places(model)
        self._order = itertools.count()
        self._taints = Taints()
        self._weights = {
            key: name for module in model.modules() for key, name in self._weights_of(module)
        }
        self._on_trial = on_trial
        self._makers: dict[int, nn.Module | None] | None = None
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []

    def start(self) -> None:
        """In a live step it goes beneath other modes, which may then end while it runs."""
        if self._running:
            return
        self._places.skip_to_now()
        self._running = True
        if self._on_trial:
            dispatch._push_mode(self)
        else:
            self._rearrange_modes([self])

    def stop(self) -> None:
        """On another thread than `start`, this only makes the tracer pass everything on."""
        self._running = False
        if self in dispatch._get_current_dispatch_mode_stack():
            self._rearrange_modes([])

    def _rearrange_modes(self, bottom: list["Tracer"]) -> None:
        others = [each for each in dispatch._get_current_dispatch_mode_stack() if each is not self]
        try:
            while torch._C._len_torch_dispatch_stack():
                dispatch._pop_mode()
        finally:
            present = dispatch._get_current_dispatch_mode_stack()
            for mode in (*bottom, *others):
                if mode not in present:
                    dispatch._push_mode(mode)

    def note_feeders(self) -> None:
        """Has taints name their feeders, which takes a look at the stack for every operation."""
        self._makers = {}

    def undo_writes(self) -> None:
        while self._overwritten:
            weight, values = self._overwritten.pop()
            weight.data.copy_(values)

    def blame(self, tensors: Iterable[Any]) -> Taint | None:
        """The taint most to blame for what is not finite in `tensors`. Call it when stopped."""
        parts = measurable(local_part(each) for each in tensors if isinstance(each, torch.Tensor))
        found = self._taints.worst(parts, {})
        return found[0] if found else None

    def blame_step(self, losses: Iterable[Any], gradients: Iterable[Any]) -> Origin | None:
        """A gradient that was not finite may have gone to another rank's shard alone."""
        taint = self.blame(losses)
        if taint is None or taint.origin is None:
            taint = self.blame(gradients)
        return (taint and taint.origin) or (self._first_sent and self._first_sent.origin)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._running or capturing():
            return func(*args, **kwargs)
        self._places.note_new_nodes()
        if types and any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # Such as DTensor, which comes back with its local tensors.
        traits = traits_of(func)
        if traits.collective:
            return self._communicate(func, args, kwargs)
        if not traits.computes:
            return func(*args, **kwargs)
        copies = self._attempt(self._copy_written, traits, args, kwargs) if traits.written else None
        random_state = RandomState() if traits.random else None
        result = func(*args, **kwargs)
        self._attempt(self._inspect, Call(func, args, kwargs, random_state), copies or {}, result)
        return result

    def _attempt(self, function: Callable[..., T], *args: Any) -> T | None:
        """A failure of ours, such as running out of memory, must not end the pass on one rank."""
        if self.error is None:
            try:
                return function(*args)
            except Exception as error:
                self.error = error.with_traceback(None)
        return None

    def _inspect(self, call: Call, copies: Copies, result: Any) -> None:
        operation, args, kwargs, _ = call
        traits = traits_of(operation)
        outputs = outputs_of(traits, args, kwargs, result)
        if operation is torch.ops.aten.copy_.default and self._is_delivery(*args[:2]):
            return
        if faulty := [(each, faults) for each in outputs if (faults := faults_in(each))]:
            unread = [] if traits.reads_written else traits.written_values(args, kwargs)
            skipped = set(map(id, measurable(unread)))
            inputs = [t for t in measurable((*args, *kwargs.values())) if id(t) not in skipped]
            if copies:
                args, kwargs = tree_map_only(
                    torch.Tensor, lambda each: copies.get(id(each), each), (args, kwargs)
                )
            self._pass_on(call._replace(args=args, kwargs=kwargs), inputs, copies, faulty)
        if self._makers is not None and outputs:
            self._makers.update(dict.fromkeys(map(storage_id, outputs), self._places.here().module))

    def _is_delivery(self, destination: torch.Tensor, source: Any) -> bool:
        """Whether a back end copies a collective's result out of a buffer of its own."""
        if not (self._received and is_measurable(destination) and is_measurable(source)):
            return False
        return storage_id(destination) in self._received and self._taints.of(source) is None

    def _copy_written(self, traits: Traits, args: Any, kwargs: Any) -> Copies:
        written = list(filter(is_measurable, tree_leaves(traits.written_values(args, kwargs))))
        if self._on_trial:
            weights = [each for each in written if storage_id(each) in self._weights]
            self._overwritten += [(each, each.clone()) for each in weights]
        return {id(each): each.clone() for each in written} if traits.reads_written else {}

    def _communicate(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Its results arrive later, so they cannot be measured now."""
        if not self._may_communicate:
            raise Refused
        self.communicated = True
        taint = self._attempt(self.blame, measurable(args))
        if taint and taint.origin and in_backward() and "reduce" in str(func):
            self._first_sent = self._first_sent or taint
        result = func(*args, **kwargs)
        for tensor in measurable((args, result)):
            self._received.add(storage_id(tensor))
            if taint is not None or self._taints.of(tensor) is None:
                self._taints.mark(tensor, taint or Taint(None, Standing.REMOTE, 0))
        return result

    def _pass_on(
        self,
        call: Call,
        inputs: list[torch.Tensor],
        copies: Copies,
        faulty: list[tuple[torch.Tensor, Faults]],
    ) -> None:
        inputs = [] if call.is_constant() else inputs
        worst = self._taints.worst(inputs, copies)
        if not _is_conclusive(worst):
            for tensor in inputs:
                self._admit(call, tensor, copies.get(id(tensor), tensor))
            worst = self._taints.worst(inputs, copies)
        taint = self._taint_of_result(call, inputs, worst, faulty)
        for tensor, _ in faulty:
            self._taints.mark(tensor, taint)
        if taint.standing is Standing.FAULT and torch._C._current_autograd_node() is not None:
            self.latest_in_backward = taint

    def _admit(self, call: Call, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """Taints an input or a weight that was not finite before the model used it."""
        key = storage_id(tensor)
        known = self._taints.of(tensor)
        if known is not None and known.standing is Standing.FAULT and not known.from_data:
            return
        if (faults := faults_in(values)) is None:
            return
        module = self._places.here().module
        # FSDP gives a module other parameters while it runs.
        weight = dict(self._weights_of(module)).get(key) or self._weights.get(key)
        if weight is None and known is not None and not (known.from_data and module is not None):
            return
        taint = self._new_taint(call, "weight" if weight else "input", [])
        if weight is not None and taint.origin is not None:
            owner = weight.rpartition(".")[0]
            origin = dataclasses.replace(taint.origin, module=owner, tensor=weight, in_model=True)
            taint = taint._replace(origin=origin, from_data=False)
        if faults.only_negative_inf and not isinstance(tensor, nn.Parameter):
            taint = taint._replace(standing=Standing.MASK)
        self._taints.mark(tensor, taint)

    def _taint_of_result(
        self,
        call: Call,
        inputs: list[torch.Tensor],
        worst: tuple[Taint, Faults] | None,
        faulty: list[tuple[torch.Tensor, Faults]],
    ) -> Taint:
        harmless = all(faults.only_negative_inf for _, faults in faulty)
        if worst is not None and (harmless or not worst[1].only_negative_inf):
            return worst[0]
        if call.has_literal_fault() and harmless:
            return self._new_taint(call, "invalid", inputs)._replace(standing=Standing.MASK)
        dtype = faulty[0][0].dtype
        count = sum(faults.total for _, faults in faulty)
        magnitude = None if dtype is torch.float64 else call.true_magnitude(dtype, count)
        if magnitude is not None and not math.isnan(magnitude):
            return self._new_taint(call, "overflow", inputs, dtype, magnitude)
        if worst is None:
            has_inf = magnitude is not None and any(bool(t.isinf().any()) for t, _ in faulty)
            return self._new_taint(call, "overflow" if has_inf else "invalid", inputs, dtype)
        # A -Inf has become NaN or +Inf here.
        taint = worst[0]
        if taint.standing is not Standing.MASK:
            return taint
        given = taint.origin is not None and taint.origin.kind != "invalid"
        if given and not traits_of(call.operation).expects_mask:
            return taint._replace(standing=Standing.FAULT)
        return self._new_taint(call, "invalid", inputs)

    def _new_taint(
        self,
        call: Call,
        kind: Kind,
        inputs: list[torch.Tensor],
        dtype: torch.dtype = torch.float32,
        magnitude: float | None = None,
    ) -> Taint:
        place, operation, phase = self._places.of_operation(call.operation)
        names = self._places.names
        origin = Origin(
            module=names.get(id(place.module), ""),
            operation=operation,
            source=place.source,
            phase=phase,
            kind=kind,
            magnitude=magnitude,
            in_model=place.module is not None,
            dtype=DTYPE_NAMES.get(dtype, "fp32"),
            replayable=self._on_trial or in_backward() or self._is_in_kept_call(),
        )
        outside = place.module is None and phase == "forward"
        makers = ((self._makers or {}).get(storage_id(each)) for each in inputs)
        return Taint(
            origin,
            Standing.FAULT,
            next(self._order),
            from_data=outside and not any(each.requires_grad for each in inputs),
            feeders=tuple(names[id(maker)] for maker in makers if maker is not None),
        )

    def note_call(self, module: nn.Module) -> None:
        if not callers(module, self._places.names)[1]:
            self._in_call_without_gradients = not torch.is_grad_enabled()

    def _is_in_kept_call(self) -> bool:
        return callers(None, self._places.names)[1] and not self._in_call_without_gradients

    def _weights_of(self, module: nn.Module | None) -> list[tuple[int, str]]:
        """The storages and names of its own parameters and buffers."""
        if module is None:
            return []
        prefix = self._places.names[id(module)]
        return [
            (storage_id(local_part(tensor)), join(prefix, name))
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
            if tensor is not None
            and not nn.parameter.is_lazy(tensor)
            and is_measurable(local_part(tensor))
        ]


def _is_conclusive(worst: tuple[Taint, Faults] | None) -> bool:
    """Whether no other input could be more to blame."""
    if worst is None:
        return False
    taint, faults = worst
    return taint.standing is Standing.FAULT and not (faults.only_negative_inf or taint.from_data)
