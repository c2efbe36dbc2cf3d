"""One optimizer's way through a step: measure, agree, decide, unscale, apply."""

import inspect
from collections import ChainMap
from typing import Any

import torch
import torch.distributed as dist
from torch.amp.grad_scaler import OptState

from ._gradients import CPU, Gradients, Sources, fingerprints, name_parameter
from ._masters import gradients_lent, masters_of, parameters_of
from ._native import Evidence, Pass
from ._ranks import is_distributed
from ._resident import Resident
from ._shards import Shards
from ._shared import Shared


def _first_parameter(optimizer: torch.optim.Optimizer) -> torch.Tensor:
    return next(p for group in optimizer.param_groups for p in group["params"])  # type: ignore[no-any-return]


class Stepper:
    def __init__(self, shared: Shared, number: int, optimizer: torch.optim.Optimizer) -> None:
        self.number = number
        self._serial = next(shared.ranks.serials)
        self.stage = OptState.READY
        self.gpu: int | None = None  # Where the next step could run without the host.
        self.device = torch.device("cpu")
        self._shared = shared
        self._gradients = Gradients()
        # One that asks for the scaler itself does without it, given unscaled gradients.
        asks = inspect.signature(optimizer.step).parameters.get("grad_scaler")
        self._fused = getattr(optimizer, "_step_supports_amp_scaling", False) and asks is None
        self._keywords = {"grad_scaler": None} if asks and asks.default is asks.empty else {}
        self._shards: Shards | None = None
        self._sources: Sources = {}
        self._parameter_count = 0
        # Bit masks of the parameters that have a gradient now, and that have been stepped.
        self._present = self._stepped = 0
        self._state_size = 0
        self._clipped = shared.session.config.max_norm is not None
        self._apply = False
        self._found_inf: torch.Tensor | None = None
        self._grad_scale: torch.Tensor | None = None

    def check(self, optimizer: torch.optim.Optimizer, must_write: bool) -> None:
        """Decides. The gradients are unscaled and clipped, unless a fused optimizer will do it."""
        shared, gradients = self._shared, self._gradients
        if (masters := masters_of(optimizer)) is not None:
            self._sources = masters.lend_gradients(lazily=not must_write)
        shards = self._find_shards(optimizer)
        together = shards is not None and bool(
            shards.groups or (shards.has_replicas and not shared.ranks.alone)
        )
        gradients.collect(optimizer.param_groups, shards, self._sources)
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
            if gpu is not None:
                self._present = int.from_bytes(gradients.native.present(), "little")
                if len(optimizer.state) < self._state_size:
                    self._stepped = 0
            resident = shared.on_device()
            if resident is not None and resident.index == gpu and self.needs_no_host:
                self._check_on_device(resident, must_write or gradients.native.awaits_write)
            else:
                self._check_on_host(optimizer, may_fold, shards if together else None)
        finally:
            gradients.release()
            self._sources = {}

    @property
    def needs_no_host(self) -> bool:
        """A fused optimizer that skips a parameter's first step leaves its state unset."""
        return self.gpu is not None and not self._present & ~self._stepped

    def _find_shards(self, optimizer: torch.optim.Optimizer) -> Shards | None:
        ranks = self._shared.ranks
        if not is_distributed():
            return None
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        if count != self._parameter_count:
            self._parameter_count = count
            self._shards = Shards(parameters_of(optimizer), ranks.group, ranks.sharded)
        return self._shards

    def _prepare_gpu(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = parameters_of(optimizer)
        self._gradients.native.set_names([self._name(optimizer, n) for n in range(len(parameters))])
        self.device = next(p.device for p in parameters if p.grad is not None)

    def _check_on_device(self, resident: Resident, must_write: bool) -> None:
        loss = self._shared.losses.on(resident.device)
        outputs = resident.check(self.number, loss, self._gradients.native, must_write)
        self._apply = True
        self._found_inf = outputs[0]
        self._grad_scale = None if must_write else outputs[1]

    def _check_on_host(
        self, optimizer: torch.optim.Optimizer, may_fold: bool, shards: Shards | None
    ) -> None:
        session, gradients = self._shared.on_host(), self._gradients
        scale = session.scaler.scale
        # One pass is quickest unless the step is clipped, and the last step is the best guess.
        one_pass = scale != 1 and not self._clipped and not gradients.native.has_fp16
        evidence = gradients.run(Pass.unscale if one_pass else Pass.census, 1 / scale)
        self._complete(evidence, optimizer)
        if shards is not None:
            evidence = self._agree(evidence, optimizer, shards)
        evidence.unscaled = one_pass

        decision = session.check(self.number, evidence)
        self._apply = decision.apply
        if not decision.apply:
            return
        self._clipped = decision.multiplier != (1 if one_pass else 1 / scale)
        unwritten = gradients.native.awaits_write
        if decision.multiplier == 1 and not unwritten:
            return
        if may_fold and not unwritten and decision.multiplier > 2**-126:
            device = _first_parameter(optimizer).device
            self._found_inf = torch.zeros((), dtype=torch.float32, device=device)
            self._grad_scale = torch.full_like(self._found_inf, 1 / decision.multiplier)
        else:
            gradients.run(Pass.multiply, decision.multiplier)

    def _agree(
        self, evidence: Evidence, optimizer: torch.optim.Optimizer, shards: Shards
    ) -> Evidence:
        ranks = self._shared.ranks
        evidence.set_rank(dist.get_rank())
        if shards.groups:
            evidence = ranks.merge_shards(
                evidence, shards.groups, _first_parameter(optimizer).device
            )
        if shards.has_replicas:
            evidence = ranks.merge_replicas(
                evidence,
                self.number,
                self._serial,
                lambda: fingerprints(parameters_of(optimizer), self._sources),
            )
        return evidence

    def found_inf(self, optimizer: torch.optim.Optimizer) -> dict[torch.device, torch.Tensor]:
        """This step's decision, in PyTorch's form."""
        if self.stage is OptState.READY:
            return {}
        found = self._found_inf
        if found is None:
            found = torch.tensor(float(not self._apply), device=_first_parameter(optimizer).device)
        return {found.device: found}

    def probe(self, optimizer: torch.optim.Optimizer) -> dict[torch.device, torch.Tensor]:
        """Whether this rank's gradients are finite now, in the same form. It decides nothing."""
        with gradients_lent(optimizer):
            self._gradients.collect(optimizer.param_groups, None, {})
            found = self._gradients.run(Pass.census, 1).first_tensor is not None
            self._gradients.release()
        device = _first_parameter(optimizer).device
        return {device: torch.tensor(float(found), device=device)}

    def _complete(self, evidence: Evidence, optimizer: torch.optim.Optimizer) -> None:
        shared = self._shared
        if not shared.ranks.joining:
            shared.losses.add_to(evidence)
        if (position := evidence.first_tensor) is not None:
            evidence.set_offender(self._name(optimizer, position))
            if shared.before_reduction and not shared.ranks.joining:
                finite = torch.stack([x.float() for x in shared.before_reduction]).isfinite()
                evidence.finite_before_reduction = bool(finite.all())

    def _name(self, optimizer: torch.optim.Optimizer, position: int) -> str:
        masters = masters_of(optimizer)
        known = ChainMap({} if masters is None else masters.names, self._shared.names)
        return name_parameter(optimizer.param_groups, position, known)

    def _refuse_fp16(self, optimizer: torch.optim.Optimizer) -> None:
        types = [getattr(p.grad, "dtype", None) for p in parameters_of(optimizer)]
        name = self._name(optimizer, types.index(torch.float16))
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
            result = optimizer.step(*args, **self._keywords | kwargs)
            self._stepped |= self._present
            self._state_size = len(optimizer.state)
            return result
        finally:
            if self._fused:
                vars(optimizer).pop("found_inf", None)
                vars(optimizer).pop("grad_scale", None)
