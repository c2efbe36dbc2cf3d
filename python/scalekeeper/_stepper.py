"""One optimizer's way through a step: measure, agree, decide, unscale, apply."""

import enum
from dataclasses import dataclass, field
from typing import Any

import torch

from ._gradients import CPU, Gradients, mesh_of, name_parameters
from ._losses import Losses
from ._masters import masters_of
from ._native import Evidence, Pass
from ._ranks import Ranks
from ._resident import Resident
from ._session import Session


class Stage(enum.Enum):
    READY = enum.auto()
    UNSCALED = enum.auto()
    STEPPED = enum.auto()


@dataclass
class Shared:
    """What the optimizers of one scaler have in common."""

    session: Session
    ranks: Ranks
    losses: Losses = field(default_factory=Losses)
    names: dict[int, str] = field(default_factory=dict)
    # The extremes of each DDP bucket, from before its all-reduce.
    before_reduction: list[torch.Tensor] = field(default_factory=list)
    resident: Resident | None = None

    def on_device(self) -> Resident | None:
        return self.resident if self.resident is not None and self.resident.in_charge else None

    def on_host(self) -> Session:
        """The session, with the state fetched from the GPU if it is there."""
        if (resident := self.on_device()) is not None:
            resident.hand_back()
        return self.session


def _first_parameter(optimizer: torch.optim.Optimizer) -> torch.Tensor:
    return next(p for group in optimizer.param_groups for p in group["params"])  # type: ignore[no-any-return]


class Stepper:
    def __init__(self, shared: Shared, number: int, optimizer: torch.optim.Optimizer) -> None:
        self.number = number
        self.stage = Stage.READY
        self.gpu: int | None = None  # Where the next step could run without the host.
        self.device = torch.device("cpu")
        self._shared = shared
        self._gradients = Gradients()
        self._fused = getattr(optimizer, "_step_supports_amp_scaling", False)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._mesh: Any = next(filter(None, map(mesh_of, parameters)), None)
        self._sharded = (
            shared.ranks.sharded
            or self._mesh is not None
            or any(getattr(p, "_fsdp_flattened", False) for p in parameters)
        )
        self._applied_once = False
        self._clipped = shared.session.config.max_norm is not None
        self._apply = False
        self._found_inf: torch.Tensor | None = None
        self._grad_scale: torch.Tensor | None = None

    def check(self, optimizer: torch.optim.Optimizer, must_write: bool) -> None:
        """Decides. The gradients are unscaled and clipped, unless a fused optimizer will do it."""
        shared, gradients = self._shared, self._gradients
        if (masters := masters_of(optimizer)) is not None:
            masters.finish_accumulating()
        together = shared.ranks.active
        repeats_plain = together and self._mesh is not None
        counts_plain = not repeats_plain or not any(self._mesh.get_coordinate())
        gradients.collect(optimizer.param_groups, counts_plain)
        try:
            may_fold = self._fused and gradients.regular and not must_write
            if gradients.native.has_fp16 and not may_fold and not shared.session.unscaled:
                self._refuse_fp16(optimizer)
            devices = gradients.native.devices
            alone_on_a_gpu = len(devices) == 1 and devices[0] != CPU and not together
            gpu = devices[0] if alone_on_a_gpu and self._fused and gradients.regular else None
            if gpu is not None and gpu != self.gpu:
                self._prepare_gpu(optimizer)
            self.gpu = gpu
            self._found_inf = self._grad_scale = None
            resident = shared.on_device()
            # A fused optimizer that skips its very first step can be left with unset state.
            if resident is not None and resident.index == gpu and self._applied_once:
                self._check_on_device(resident, must_write)
            else:
                self._check_on_host(optimizer, may_fold, together)
        finally:
            gradients.release()

    @property
    def needs_no_host(self) -> bool:
        return self.gpu is not None and self._applied_once

    def _prepare_gpu(self, optimizer: torch.optim.Optimizer) -> None:
        self._gradients.native.set_names(self._names(optimizer))
        groups = optimizer.param_groups
        self.device = next(p.device for g in groups for p in g["params"] if p.grad is not None)

    def _check_on_device(self, resident: Resident, must_write: bool) -> None:
        loss = self._shared.losses.on(resident.device)
        outputs = resident.check(self.number, loss, self._gradients.native, must_write)
        self._apply = True
        self._found_inf = outputs[0]
        self._grad_scale = None if must_write else outputs[1]

    def _check_on_host(
        self, optimizer: torch.optim.Optimizer, may_fold: bool, together: bool
    ) -> None:
        session, gradients = self._shared.on_host(), self._gradients
        scale = session.scaler.scale
        # One pass is quickest unless the step is clipped, and the last step is the best guess.
        one_pass = scale != 1 and not self._clipped and not gradients.native.has_fp16
        evidence = gradients.run(Pass.unscale if one_pass else Pass.census, 1 / scale)
        self._complete(evidence, optimizer)
        if together and self._sharded:
            device = _first_parameter(optimizer).device
            evidence = self._shared.ranks.merge_shards(evidence, self._mesh, device)
        elif together:
            evidence = self._shared.ranks.merge_replicas(evidence, self.number)
        evidence.unscaled = one_pass

        decision = session.check(self.number, evidence)
        self._apply = decision.apply
        if not decision.apply:
            return
        self._clipped = decision.multiplier != (1 if one_pass else 1 / scale)
        if decision.multiplier == 1:
            return
        if may_fold and decision.multiplier > 2**-126:
            device = _first_parameter(optimizer).device
            self._found_inf = torch.zeros((), dtype=torch.float32, device=device)
            self._grad_scale = torch.full_like(self._found_inf, 1 / decision.multiplier)
        else:
            gradients.run(Pass.multiply, decision.multiplier)

    def _complete(self, evidence: Evidence, optimizer: torch.optim.Optimizer) -> None:
        shared = self._shared
        if not shared.ranks.joining:
            shared.losses.add_to(evidence)
        if (position := evidence.first_tensor) is not None:
            evidence.set_offender(self._names(optimizer)[position])
            if shared.before_reduction and not shared.ranks.joining:
                finite = torch.stack([x.float() for x in shared.before_reduction]).isfinite()
                evidence.finite_before_reduction = bool(finite.all())

    def _names(self, optimizer: torch.optim.Optimizer) -> list[str]:
        masters = masters_of(optimizer)
        known = self._shared.names | ({} if masters is None else masters.names)
        return name_parameters(optimizer.param_groups, known)

    def _refuse_fp16(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        name = next(
            name
            for name, p in zip(self._names(optimizer), parameters, strict=True)
            if p.grad is not None and p.grad.dtype is torch.float16
        )
        raise ValueError(
            f"{name!r} has fp16 gradients, which would underflow if they were unscaled in place. "
            "Add this line after creating the optimizer: "
            "scalekeeper.use_master_weights(optimizer, model)"
        )

    def step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if not self._apply:
                return None
            if self._found_inf is not None:
                optimizer.found_inf = self._found_inf
            if self._grad_scale is not None:
                own = getattr(optimizer, "grad_scale", None)
                optimizer.grad_scale = self._grad_scale if own is None else self._grad_scale * own
            result = optimizer.step(*args, **kwargs)
            self._applied_once = True
            return result
        finally:
            if self._fused:
                vars(optimizer).pop("found_inf", None)
                vars(optimizer).pop("grad_scale", None)
