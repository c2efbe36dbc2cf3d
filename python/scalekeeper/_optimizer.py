"""One optimizer's side of a step: its gradients, and PyTorch's protocol for a fused one."""

import functools
import inspect
import weakref
from typing import Any

import torch

from . import _native
from ._devices import capturing, gpu_device, never_compiled
from ._engine import Engine
from ._gradients import Gradients, mesh_of
from ._native import Stage, Writer
from ._scale import ScaleTensors
from ._topology import ALONE, SILENT, Topology
from .masters import masters_of, parameters_of


class Stamp:
    """A gradient as it was at some moment, without keeping it alive."""

    __slots__ = ("_gradient", "_version", "parameter")

    def __init__(self, parameter: torch.Tensor) -> None:
        gradient: Any = parameter.grad
        self.parameter = parameter
        self._gradient, self._version = weakref.ref(gradient), gradient._version

    @property
    def replaced(self) -> bool:
        gradient = self.parameter.grad
        return gradient is None or gradient is not self._gradient()

    @property
    def changed(self) -> bool:
        return self.replaced or self._gradient()._version != self._version  # type: ignore[union-attr]


class TrackedOptimizer:
    """What the scaler knows of an optimizer. It holds no reference to the optimizer itself."""

    def __init__(self, engine: Engine, number: int, optimizer: torch.optim.Optimizer) -> None:
        self.number = number
        self.parameters: list[torch.Tensor] = []
        self.leaves: list[torch.Tensor] = []  # The model's: for a master, its fp16 parameter.
        self.hides_accumulation = False  # FSDP adds to the gradients, and autograd does not.
        self.is_shared = False  # Another optimizer has some of its parameters.
        self.stamp: Stamp | None = None  # Of its first gradient, as we last left it.
        self.masters = masters_of(optimizer)
        self._engine = engine
        self._gradients = Gradients()
        self._sharing = ALONE
        self._outdated = True
        self._hook: Any = None
        self._meshes_seen = -1
        # If step() takes `grad_scaler`, we unscale first and pass None.
        asks = inspect.signature(optimizer.step).parameters.get("grad_scaler")
        self._fused = getattr(optimizer, "_step_supports_amp_scaling", False) and asks is None
        self._keywords = {"grad_scaler": None} if asks and asks.default is asks.empty else {}
        # Bit masks of the parameters that have a gradient now, and of those that have state.
        self._present = self._has_state = 0
        self._state_size = 0
        self._first = 0  # The position of the first gradient.
        # On the GPU: found_inf, grad_scale and the norm, and a view of each.
        self._outputs: torch.Tensor | None = None
        self._views: tuple[torch.Tensor, ...] = ()
        self._given: dict[str, torch.Tensor] = {}  # Attributes that we have set on the optimizer.

    def follow(self, optimizer: torch.optim.Optimizer, model: torch.nn.Module | None) -> None:
        """Takes up a change of the optimizer's parameters."""
        self.masters = masters_of(optimizer)
        if self.masters is not None:
            self.masters.follow_model()
        self._outdated |= self._gradients.native.changed(optimizer.param_groups)
        if not self._outdated:
            return
        self._meshes_seen, self._has_state = -1, 0
        self.parameters = parameters_of(optimizer)
        self.leaves = self.parameters if self.masters is None else self.masters.leaves()
        self.hides_accumulation = any(
            mesh_of(p) is not None or hasattr(p, "_fsdp_flattened") for p in self.parameters
        )
        self._gradients.native.set_names(self._names(optimizer, model))
        self._outdated = False

    def _names(self, optimizer: torch.optim.Optimizer, model: torch.nn.Module | None) -> list[str]:
        """From the model, or else from the optimizer, or else by place and shape."""
        known = {} if self.masters is None else dict(self.masters.names)
        known |= {id(p): name for name, p in (() if model is None else model.named_parameters())}
        places = [
            (g, n, group.get("param_names"))
            for g, group in enumerate(optimizer.param_groups)
            for n in range(len(group["params"]))
        ]
        return [
            known.get(id(leaf))
            or (given and given[n])
            or f"parameter {n} of group {g}, of shape {tuple(leaf.shape)}"
            for leaf, (g, n, given) in zip(self.leaves, places, strict=True)
        ]

    def check(
        self,
        optimizer: torch.optim.Optimizer,
        topology: Topology | None,
        scales: ScaleTensors,
        must_write: bool,
        **options: Any,
    ) -> bool:
        """`topology` is None inside a Join. Returns False if no rank has a gradient."""
        if topology is not None and self._meshes_seen != len(topology.meshes):
            self._sharing = topology.sharing(self.parameters)
            if self._sharing is SILENT and self._engine.scaled:
                topology.refuse_partial_replicas(self.leaves)
            self._meshes_seen = len(topology.meshes)
        sharing = SILENT if topology is None else self._sharing
        gradients = self._gradients
        if must_write and self._hook is None and self._engine.reporter.record is not None:
            self._hear_of_steps(optimizer)
        # Another optimizer will find a shared gradient as this one leaves it.
        must_write = must_write or self.is_shared
        lend = None
        if self.masters is not None and must_write:
            self.masters.lend_gradients()
        elif self.masters is not None:
            lend = self.masters.lend_gradients
        folds = Writer.optimizer if self._fused else Writer.if_applied
        try:
            gradients.collect(self.parameters, sharing.counted, sharing.counts, lend)
            if gradients.first_fp16 is not None and self._engine.scaled:
                raise self._fp16_error(gradients.first_fp16)
            present = gradients.native.present()
            self._first = present.find(1)
            outputs = None
            if self._fused and (gpu := gradients.native.only_gpu) is not None:
                self._present = int.from_bytes(present, "little")
                outputs = self._outputs_on(gpu, optimizer, scales)
                if sharing.exchange is not None and sharing.exchange.device != gpu_device(gpu):
                    outputs = None
            if outputs is None and capturing():
                raise RuntimeError(
                    "a CUDA graph can hold a whole step only with a fused, capturable optimizer "
                    "whose gradients are dense and on one GPU, after a step has run outside it"
                )
            writer = Writer.always if must_write else folds
            return self._engine.check(
                self.number, gradients, writer, sharing, outputs=outputs, **options
            )
        except _native.Fp16InPlace:
            raise self._fp16_error(gradients.native.first_fp16) from None
        finally:
            gradients.release()
            self.take_stamp()

    def _hear_of_steps(self, optimizer: Any) -> None:
        """After unscale_, some loops call the optimizer's step themselves."""
        while optimizer is not None and not hasattr(optimizer, "_optimizer_step_post_hooks"):
            optimizer = getattr(optimizer, "optimizer", None)  # A wrapper, such as accelerate's.
        hook = functools.partial(_note_step, weakref.ref(self))
        self._hook = optimizer and optimizer.register_step_post_hook(hook)

    def take_stamp(self) -> None:
        first = self.leaves[self._first] if 0 <= self._first < len(self.leaves) else None
        self.stamp = None if first is None or first.grad is None else Stamp(first)

    def _outputs_on(
        self, gpu: int, optimizer: torch.optim.Optimizer, scales: ScaleTensors
    ) -> torch.Tensor | None:
        """Where the check's results go if it can do without the host, and otherwise None."""
        engine, device = self._engine, gpu_device(gpu)
        if self._outputs is None or self._outputs.device != device or engine.gpu != gpu:
            if not engine.follow(self.number, self._gradients.native, scales.on(device).data_ptr()):
                return None
            with torch.inference_mode(False):
                outputs = torch.empty(3, dtype=torch.float32, device=device)
                self._views, self._outputs = outputs.unbind(), outputs
        if len(optimizer.state) < self._state_size:
            self._has_state = 0
        # A fused optimizer that skips a parameter's first step can leave its state unset.
        if self._present & ~self._has_state and not optimizer.defaults.get("capturable"):
            return None
        return None if engine.waits and not capturing() else self._outputs

    def _fp16_error(self, position: int | None) -> ValueError:
        return ValueError(
            f"{self._gradients.native.name(position or 0)!r} has fp16 gradients, which would "
            "underflow if they were unscaled in place. Add this line after creating the optimizer: "
            "scalekeeper.use_master_weights(optimizer, model)"
        )

    def found_inf(self) -> torch.Tensor:
        """The latest decision, as 0 or 1 on the parameters' device. It does not wait."""
        verdict = self._engine.verdict(self.number)
        return self._views[0] if verdict.on_gpu else self._constant(not verdict.apply)

    def grad_norm(self) -> torch.Tensor:
        """The same for the latest norm, which is unscaled and from before clipping."""
        if self._engine.verdict(self.number).on_gpu:
            return self._views[2].clone()
        return self._constant(self._engine.result(self.number).grad_norm)

    def _constant(self, value: float) -> torch.Tensor:
        value = value if abs(value) <= torch.finfo(torch.float32).max else value * torch.inf
        return torch.full((), value, dtype=torch.float32, device=self.parameters[0].device)

    def step(self, optimizer: Any, apply: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        """Only the optimizer's own step is left for torch.compile to see."""
        try:
            result = optimizer.step(*args, **self._keywords | kwargs) if apply else None
        except BaseException:
            self._end_step(optimizer, completed=False)
            raise
        self._end_step(optimizer, completed=True)
        return result

    def begin_step(self, optimizer: Any) -> bool:
        """Returns whether to call the optimizer, which has then been told what it needs."""
        if self._given:
            self._take_back(optimizer)  # An interrupt may have left them.
        unlent = self.masters is not None and not self.masters.loans.lent
        if unlent and self._engine.stage(self.number) is Stage.interrupted:
            raise RuntimeError("these gradients were already used; run the backward pass again")
        verdict = self._engine.raising(self._engine.begin_step, self.number)
        if verdict.apply and (verdict.on_gpu or verdict.folded):
            given = {"found_inf": self.found_inf()}
            if verdict.folded:
                factor = self._views[1] if verdict.on_gpu else self._constant(verdict.grad_scale)
                own = getattr(optimizer, "grad_scale", None)
                given["grad_scale"] = factor if own is None else factor * own
            self._given = given
            for name, value in given.items():
                setattr(optimizer, name, value)
        return verdict.apply

    @never_compiled
    def _end_step(self, optimizer: torch.optim.Optimizer, completed: bool) -> None:
        if self._given:
            self._take_back(optimizer)
        self.take_stamp()
        if completed:
            if self.masters is not None:
                self.masters.loans.take_back()
            if self._present and self._engine.verdict(self.number).apply:
                self._has_state |= self._present
                self._state_size = len(optimizer.state)
            self._engine.end_step(self.number)
            self._engine.note_step(self.number)

    def _take_back(self, optimizer: torch.optim.Optimizer) -> None:
        for name, value in self._given.items():
            if getattr(optimizer, name, None) is value:
                delattr(optimizer, name)
        self._given = {}


@never_compiled
def _note_step(reference: "weakref.ref[TrackedOptimizer]", *_: Any) -> None:
    if (tracked := reference()) is not None:
        tracked._engine.note_step(tracked.number)
