"""What a scaler does with `model=`: guard the statistics, and search after incurable skips."""

import contextlib
import itertools
import logging
import math
import weakref
from collections import ChainMap, deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .. import _native
from .._devices import capturing
from .._reporting import logger
from ._buffers import Buffers
from ._calls import Calls, Data, callers
from ._entrances import Entrances
from ._fp32 import require_movable, resolve
from ._hooks import Hooks
from ._live import LiveTrace
from ._modules import require_module, unwrapped
from ._origin import Origin
from ._peers import Peers
from ._places import in_backward, in_method_of
from ._search import Search, Step
from ._trial import in_trial

if TYPE_CHECKING:
    from .._engine import Engine
    from .._topology import Sharing

ROUTINE = ("overflow", "vanished_gradients")
UNDECLARED = (
    "rescue=True must move the same modules on every rank, so it cannot work inside a Join, or "
    "without knowing which ranks train this model. Pass the DDP or FSDP module as model=, or "
    "process_group=, which is False for separate models."
)


def warn_of_missing_model(fp32_modules: list[str]) -> None:
    if fp32_modules:
        logger.warning(
            "the loaded run had modules in fp32, but this scaler has no model to move them in. "
            "Pass model=, or call scalekeeper.keep_in_fp32(model, %r)",
            fp32_modules,
        )


def _has_bad_loss(summary: _native.StepSummary) -> bool:
    return summary.loss is not None and not math.isfinite(summary.loss)


def _is_incurable(summary: _native.StepSummary) -> bool:
    decision = summary.decision
    return not decision.apply and (decision.reason not in ROUTINE or _has_bad_loss(summary))


class ModelWatch:
    """The scaler calls `note_loss`, `begin_check` and `end_step`, and its engine the rest.

    `repair` is a method of the scaler, which tells the machine of a repair. It is held weakly, as
    the engine is.
    """

    def __init__(
        self,
        model: nn.Module,
        engine: "Engine",
        repair: Callable[[], bool],
        *,
        replay: bool = False,
        rescue: bool = False,
    ) -> None:
        require_module(model)
        if rescue:
            require_movable(model)
        self.options = {"replay": replay, "rescue": rescue}
        self._model, self._rescues = model, rescue
        self._engine: Engine = weakref.proxy(engine)
        self._run = _Run(self._engine, repair)
        self._search = Search(model, self._run, replay or rescue, rescue)
        self._buffers = buffers = Buffers(model)
        self._calls = Calls(model) if replay or rescue else None
        self._hooks = Hooks(self._on_call, self._on_load, self._on_save)
        self._entrances = Entrances(model, self._hooks, lambda: replay or rescue or bool(buffers))
        self._search_hooks = Hooks(self._on_call)  # On every other module, while tracing.
        self._trace: LiveTrace | None = None
        self._checked = False  # In this step.
        self._number = 0  # Of the last step that ended.
        self._failed_at: int | None = None
        self._steps: dict[int, Step] = {}
        self._heard: deque[_native.StepSummary] = deque(maxlen=1024)

    def attach(self) -> None:
        """From now on the engine keeps it, and closes it."""
        engine = self._engine
        engine.model_watch, engine.keeps_steps, engine.waits = self, True, self._rescues
        self._entrances.place()

    @property
    def origin(self) -> Origin | None:
        return self._search.origin

    @property
    def fp32_modules(self) -> list[str]:
        return self._search.fp32_modules

    # During a step.

    def _on_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not (in_trial() or in_backward()):
            with _contained():
                self._note_call(module, args, kwargs)

    def _note_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._entrances.was_called = True
        # In PyTorch 2.4, the wrapper of a compiled model is always `training`.
        self._buffers.before_call(module, unwrapped(module).training)
        if self._calls is None and self._trace is None:
            return
        members = ChainMap(self._hooks.modules, self._search_hooks.modules)
        if torch.is_grad_enabled():
            # A copy of the module, such as a replica, may share its hooks.
            if self._calls is not None and id(module) in members and not capturing():
                self._calls.note(module, args, kwargs, members)
        elif not unwrapped(self._model).training:
            if self._trace is not None:
                self._trace.note_evaluation()
            return
        elif callers(module, members)[1] or not in_method_of(self._model):
            return
        elif self._calls is not None:  # The model's own code is running a frozen part.
            self._calls.has_begun = True
        if self._trace is not None:
            self._trace.note_call(module)

    @contextlib.contextmanager
    def running_on(self, batch: Any) -> Iterator[None]:
        """For a framework that runs the model's own code without calling the model."""
        with _contained():
            if self._buffers:
                self._buffers.before_call(self, training=True)
            if self._calls is not None:
                self._calls.batch = Data(batch) or None
            if self._trace is not None:
                self._trace.start()
        try:
            yield
        finally:
            if self._calls is not None:
                self._calls.batch = None

    def leave_out_batch(self, loss: torch.Tensor | None) -> None:
        """No backward pass will follow the latest forward pass."""
        self._stop_tracing()
        if self._calls is not None:
            self._calls.take()
        with _contained():
            self._buffers.end_pass(loss)

    def _on_load(self, module: nn.Module, unmatched_keys: Any) -> None:
        with _contained():
            self._buffers.after_load()

    def _on_save(self, *_: Any) -> None:
        if not in_trial():
            with _contained():
                self._buffers.before_state_dict()

    def note_loss(self, loss: torch.Tensor) -> None:
        if self._trace is not None:
            with _contained():
                self._trace.note_loss(loss)
        if self._calls is not None:
            self._calls.has_begun = False
        self._buffers.note_loss(loss)

    def begin_check(self) -> None:
        """Before anything touches the gradients."""
        self._checked = True
        if self._trace is not None:
            with _contained():
                self._trace.stop()

    def note_sharing(self, sharing: "Sharing") -> None:
        if self._rescues and sharing.loss_is_local:
            raise ValueError(UNDECLARED)
        # Where losses are local, the ranks search at different times.
        self._run.exchange = None if sharing.loss_is_local else sharing.exchange

    def hear(self, summaries: list[_native.StepSummary]) -> None:
        self._heard += summaries

    # When it ends.

    def end_step(self) -> None:
        """After the engine's update."""
        engine = self._engine
        if engine.waits and engine.gpu is not None and not capturing():
            engine.wait()
            engine.report()
        self._close_step()
        if not capturing():
            with _contained():
                self._digest(self._number - (0 if self._hears_at_once() else _native.LAG))
            with _contained():
                self._entrances.follow_model(self._buffers.restart)
                self._prepare_next_step()

    def explain_failure(self, number: int) -> Origin | None:
        """Only within a step do all ranks get here together, and so may search."""
        if self._checked and self._failed_at != number and not capturing():
            self._failed_at = number
            self._close_step()
            latest = self._steps[self._number]
            with _contained():
                self._digest(number - 1)
                self._search.hear_of_failure(number, self._steps.get(number, latest))
        elif self._checked:
            self._close_step()
        self._steps.clear()
        self._stop_tracing()
        return self.origin

    def _hears_at_once(self) -> bool:
        """The same on all ranks, though one with no gradients may be deciding on its host."""
        exchange = self._run.exchange
        on_gpu = self._engine.gpu is not None or (exchange and exchange.device.type == "cuda")
        return self._engine.waits or not on_gpu

    def _close_step(self) -> None:
        trace, calls = self._trace, [] if self._calls is None else self._calls.take()
        self._stop_tracing()
        latest = self._heard[-1].step if self._heard else 0
        at_once = self._hears_at_once()
        self._number = (latest or self._number) if at_once else max(self._number + 1, latest)
        self._steps[self._number] = (
            Step(calls) if trace is None else Step(calls, True, trace.origin)
        )
        self._steps.pop(self._number - 2 * _native.LAG, None)
        self._checked = False
        if self._buffers:
            bad = any(each.step == self._number and _has_bad_loss(each) for each in self._heard)
            with _contained():
                self._buffers.end_step(bad)

    def _digest(self, last: int) -> None:
        """Up to the same step on all ranks, though a rank that read its scaler has heard more."""
        due = []
        while self._heard and self._heard[0].step <= last:
            due.append(self._heard.popleft())
        for number, group in itertools.groupby(due, lambda each: each.step):
            summaries, step = list(group), self._steps.pop(number, Step())
            if any(each.state == "failed" for each in summaries):
                continue
            if any(map(_is_incurable, summaries)):
                self._search.hear_of_incurable_skip(number, step)
            else:
                applied = all(each.decision.apply for each in summaries)
                self._search.hear_of_sound_step(number, step, applied)

    def _prepare_next_step(self) -> None:
        self._engine.waits = self._rescues or self._search.wants_trace
        if self._search.wants_trace:
            self._trace = LiveTrace(self._model)
            self._trace.prepare()
            # The others stay as they are, since compiled code is guarded on them.
            rest = (each for each in self._model.modules() if id(each) not in self._hooks.modules)
            self._search_hooks.move_to(rest)

    def _stop_tracing(self) -> None:
        if self._trace is not None:
            self._trace.close()
            self._search_hooks.move_to([])
            self._trace = None

    # Checkpoints.

    def resolve(self, names: list[str]) -> list[str]:
        return resolve(self._model, names)

    def restart(self, fp32_modules: list[str]) -> None:
        """After the engine was reset or loaded. Modules that are in fp32 stay there."""
        self._stop_tracing()
        self._search.reset()
        if fp32_modules:
            self._search.keep(fp32_modules)
        self._heard.clear()
        self._steps.clear()
        self._number, self._failed_at, self._checked = self._engine.steps, None, False
        self._engine.waits = self._rescues
        self._buffers.restart()

    def close(self) -> None:
        self._stop_tracing()
        self._entrances.close()


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.warning("watching the model failed; training goes on", exc_info=True)


class _Run:
    """The scaler, as a search sees it."""

    def __init__(self, engine: "Engine", repair: Callable[[], bool]) -> None:
        self.exchange: Any = None
        self._engine = engine
        self._repair = weakref.WeakMethod(repair)

    @property
    def patience(self) -> int:
        return self._engine.config.patience

    def peers(self) -> Peers:
        return Peers(self.exchange)

    def repair(self) -> bool:
        repair = self._repair()
        return repair is not None and repair()

    def tell(self, message: str | None, line: dict[str, object] | None) -> None:
        if line is not None:
            self._engine.reporter.write(line)
        if message is not None:
            self._engine.reporter.say(logging.WARNING, message)
