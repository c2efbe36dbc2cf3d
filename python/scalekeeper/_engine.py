"""The native engine, with its reports delivered and its failure raised as ours."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from . import _native
from ._devices import capturing, gpu_device
from ._gradients import Gradients
from ._native import Watched, Writer
from ._record import RecordPath
from ._reporting import Reporter, StepResult, TrainingFailed
from ._topology import Sharing

if TYPE_CHECKING:
    from .origin._watch import ModelWatch

Result = TypeVar("Result")
# Beyond this many, values that wait on a device are merged, so that memory stays bounded.
WAITING_LIMIT = 1024


class Engine(_native.Engine):
    """Every decision, the scale and each optimizer's stage are in the base class."""

    def __init__(self, config: _native.Config, record: RecordPath) -> None:
        super().__init__(config)
        self.config = config
        self.scaled = config.scaling is not _native.Scaling.none
        self.reporter = Reporter(record, self.scaled)
        self.keeps_steps = record is not None
        self.waits = False  # Decide on the host even where the GPU could, to hear of it at once.
        self.model_watch: ModelWatch | None = None
        self.loss_divisor: float = 1  # A framework divides each loss by this, for accumulation.
        self._latest = 0  # The optimizer that was checked last.
        self._optimizers = 1  # One more than the highest number.
        self._waiting: dict[Watched, list[torch.Tensor]] = {}
        self.report()

    def watch(self, value: torch.Tensor, what: Watched = Watched.loss) -> None:
        """Notes a one-element tensor's value as it is now, without a wait or a reference to it."""
        value = getattr(value, "_local_tensor", value)
        if self.loss_divisor != 1 and what is Watched.loss:
            value = value.detach().float() * self.loss_divisor
        if (gpu := self.gpu) is not None and value.device == gpu_device(gpu):
            value = value if value.dtype is torch.float32 else value.detach().float()
            if type(value) is torch.Tensor:
                self.watch_on_gpu(value.data_ptr(), what)
                return
        if value.is_cpu:
            self.watch_value(value.item(), what)
        elif not capturing():  # A captured value does not exist yet.
            waiting = self._waiting.setdefault(what, [])
            waiting.append(value.detach().to(torch.float32, copy=True).reshape(()))
            if len(waiting) == WAITING_LIMIT:
                waiting[:] = [_mean(waiting)]

    def check(
        self,
        optimizer: int,
        gradients: Gradients,
        writer: Writer,
        sharing: Sharing,
        *,
        outputs: torch.Tensor | None = None,
        max_norm: float | None = None,
        flagged: bool = False,
        never_cleared: bool = False,
        largest_norm: float = math.inf,
    ) -> bool:
        """Measures, gathers, decides and applies. False if no rank has a gradient."""
        if self.model_watch is not None:
            self.model_watch.note_sharing(sharing)
        while self._waiting:
            what, values = self._waiting.popitem()
            if outputs is not None:
                self.watch(_mean(values).to(outputs.device), what)
            else:
                self.watch_value(_mean(values).item(), what)
        self.reporter.is_logging_rank = sharing.is_logging_rank
        self.reporter.names_rank = sharing.loss_is_local
        self._latest, self._optimizers = optimizer, max(self._optimizers, optimizer + 1)
        exchange = sharing.exchange
        found = self.raising(
            self.run_check,
            optimizer,
            gradients.native,
            writer,
            0 if outputs is None else outputs.data_ptr(),
            exchange and (exchange.through_host if outputs is None else exchange.direct),
            max_norm,
            flagged,
            sharing.loss_is_local,
            never_cleared,
            largest_norm,
        )
        if found and (record := self.reporter.record) is not None:
            record.note_check(optimizer)
        return found

    def note_step(self, optimizer: int) -> None:
        """The optimizer's own step has run to its end."""
        if (record := self.reporter.record) is not None:
            record.note_step(optimizer)

    def update(self) -> None:
        super().update()
        if (record := self.reporter.record) is not None and record.unstepped and not capturing():
            record.note_update(self.steps)  # This waits for the GPU.

    def raising(self, call: Callable[..., Result], *arguments: Any) -> Result:
        """Makes a native call that may find that the run has failed."""
        try:
            return call(*arguments)
        except _native.Failed as failed:
            report, cause, step = failed.args
        reports, steps = self._take_news()
        origin = None if self.model_watch is None else self.model_watch.explain_failure(step)
        failure = TrainingFailed(self._message_of(report), cause, step, origin)
        self.reporter.tell(reports, steps, self._message_of)
        self.reporter.stop_waiting()
        fields = {"failed": f"training failed ({failure.cause})", "at_step": failure.step}
        self.reporter.write(dict(fields))
        raise failure

    def report(self) -> None:
        reports, steps = self._take_news()
        if reports or steps:
            self.reporter.tell(reports, steps, self._message_of)

    def _take_news(self) -> tuple[list[_native.Report], list[_native.StepSummary]]:
        reports, steps = self.take_news()
        if self.model_watch is not None:
            self.model_watch.hear(steps)
        return reports, steps

    def _message_of(self, report: _native.Report) -> str:
        if self.model_watch is None or report.severity != "error":
            return report.message
        origin = self.model_watch.origin
        return _native.failure_message(report, None if origin is None else origin.native())

    def close(self) -> None:
        """Delivers the reports that are still on their way from a GPU."""
        if self.model_watch is not None:
            self.model_watch.close()
        self.flush()
        self.report()
        self.reporter.stop_waiting()

    def result(self, optimizer: int | None = None) -> StepResult:
        self.wait()
        number = self._latest if optimizer is None else optimizer
        return StepResult.of(self.decision(number), number)

    def metrics(self) -> dict[str, float]:
        last = self.result()
        values = {
            "steps": self.steps,
            "skips": self.skips,
            "skipped": last.skipped,
            "grad_norm": last.grad_norm,
            **dict(zip(_native.WARNINGS, self.warnings, strict=True)),
            **({"scale": self.scale} if self.scaled else {}),
        }
        for number in range(self._optimizers if self._optimizers > 1 else 0):
            values[f"optimizer_{number}/skipped"] = (result := self.result(number)).skipped
            values[f"optimizer_{number}/grad_norm"] = result.grad_norm
        return {f"scalekeeper/{name}": float(value) for name, value in values.items()}


def _mean(values: list[torch.Tensor]) -> torch.Tensor:
    """Finite if they all are."""
    if len(values) == 1:
        return values[0]
    return (torch.stack([each.to(values[0].device) for each in values]) / len(values)).sum()


class Readings:
    """What a scaler or a plug-in tells of its run. On a GPU, each of these waits for it."""

    _engine: Engine

    def _read(self) -> Engine:
        self._engine.wait()
        self._engine.report()
        return self._engine

    @property
    def state(self) -> str:
        """One of warmup, searching, stable and failed."""
        return self._read().state

    @property
    def last_step(self) -> StepResult:
        """Of the optimizer that was last stepped or unscaled."""
        return self._read().result()

    def metrics(self) -> dict[str, float]:
        """Flat and numeric, for TensorBoard or W&B."""
        return self._read().metrics()

    def get_scale(self) -> float:
        return self._read().scale
