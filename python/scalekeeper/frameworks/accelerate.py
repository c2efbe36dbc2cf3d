"""Hugging Face accelerate."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .._grad_scaler import GradScaler
from ..masters import leaves_of
from ._clipping import Parameters, as_list, clip_by_norm, clip_partial_sums, unscale
from ._handle import Handle
from ._scaler import AttachedScaler
from ._wrap import Method, base_named, wrap

# A `scaler.pt` would keep a run that has no scaler of its own from opening the checkpoint.
STATE_FILE = "scalekeeper.json"
UNSERVED = {"MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


def attach(accelerator: Any, **options: Any) -> Handle:
    handle = AcceleratorHandle(accelerator, options)
    handle._take_over(accelerator)
    return handle


def unscales_by_itself(accelerator: Any) -> bool:
    return bool(accelerator.native_amp and accelerator.mixed_precision == "fp16")


def _unwrapped(optimizer: Any) -> Optimizer:
    while base_named(optimizer, "AcceleratedOptimizer"):
        optimizer = optimizer.optimizer
    return optimizer  # type: ignore[no-any-return]


def _optimizers_of(accelerator: Any) -> list[Optimizer]:
    return list(dict.fromkeys(map(_unwrapped, accelerator._optimizers)))


class Clipping:
    """Has an accelerator check the gradients before it clips them, in any precision."""

    def __init__(self, accelerator: Any, scaler: GradScaler) -> None:
        self.must_write = True
        self._accelerator, self._scaler = accelerator, scaler
        wrap(accelerator, unscale_gradients=self._unscale, clip_grad_norm_=self._clip)

    def _unscale(self, _: Method, optimizer: Any = None) -> None:
        if not self._accelerator.sync_gradients and not self._scaler._engine.scaled:
            return
        if optimizer is None:
            optimizer = self._accelerator._optimizers
        chosen = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        unscale(self._scaler, map(_unwrapped, chosen))

    def _clip(
        self, stock: Method, parameters: Parameters, max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        accelerator, scaler, parameters = self._accelerator, self._scaler, as_list(parameters)
        if not accelerator.sync_gradients:
            norm = clip_partial_sums(scaler, parameters, max_norm, norm_type)
            if isinstance(scaler, AttachedScaler):
                scaler.after_backward()
            return norm
        is_fsdp1 = accelerator.distributed_type == "FSDP" and not accelerator.is_fsdp2
        clip_shards = functools.partial(stock, parameters, max_norm, norm_type)
        return clip_by_norm(
            scaler,
            _optimizers_of(accelerator),
            parameters,
            max_norm,
            norm_type,
            must_write=self.must_write,
            clip_shards=clip_shards if is_fsdp1 else None,
        )


class AcceleratorHandle(Handle):
    def __init__(self, accelerator: Any, options: dict[str, Any]) -> None:
        if name := UNSERVED.get(accelerator.distributed_type.value):
            raise ValueError(f"scalekeeper cannot serve accelerate under {name}")
        stock = accelerator.scaler if unscales_by_itself(accelerator) else None
        super().__init__(accelerator.device, stock, options)
        self._accelerator = accelerator
        self._clipping: Clipping | None = None
        self._prepared: list[nn.Module] = []
        self._hidden_by_ddp: list[nn.Module] = []  # Prepared before us, so we lack the wrapper.
        self._is_preparing = False

    def _take_over(self, accelerator: Any) -> bool:
        if not self._claim(accelerator):
            return False
        self._accelerator, self._prepared = accelerator, list(accelerator._models)
        is_ddp = accelerator.distributed_type.value.startswith("MULTI_")
        self._hidden_by_ddp = list(self._prepared) if is_ddp else []
        wrap(
            accelerator,
            prepare=self._prepare,
            prepare_model=self._prepare,
            prepare_optimizer=self._prepare,
            free_memory=self._free_memory,
            log=self._log,
            save_state=self._after_synchronizing,
            end_training=self._after_synchronizing,
        )
        if not self._is_deepspeed:
            wrap(accelerator, backward=self._backward)
            self._clipping = Clipping(accelerator, self._scaler)
            accelerator.register_save_state_pre_hook(self._on_save_state)
            accelerator.register_load_state_pre_hook(self._on_load_state)
        self._serve()
        return True

    @property
    def _is_deepspeed(self) -> bool:
        return bool(self._accelerator.distributed_type == "DEEPSPEED")

    # Models and optimizers.

    def _prepare(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        if self._is_preparing:  # Parameters may be replaced until the outer call ends.
            return stock(*args, **kwargs)
        self._is_preparing = True
        try:
            result = stock(*args, **kwargs)
        finally:
            self._is_preparing = False
        results = result if isinstance(result, tuple) else [result]
        self._prepared += (each for each in results if isinstance(each, nn.Module))
        self._serve()
        return result

    def _models(self) -> Iterator[nn.Module]:
        yield from self._prepared

    def _serve(self) -> None:
        accelerator, scaler = self._accelerator, self._scaler
        if self._is_deepspeed:
            for engine in self._prepared:
                self._serve_engine(engine)
            return
        scaler.framework_scales = unscales_by_itself(accelerator)
        accelerator.scaler = scaler if scaler.framework_scales else None
        optimizers = _optimizers_of(accelerator)
        facts = {"process_group": dist.group.WORLD} if self._lacks_ddp(optimizers) else {}
        scaler.serve(list(self._models()), optimizers, **facts)
        for wrapper in accelerator._optimizers:
            while base_named(wrapper.optimizer, "AcceleratedOptimizer"):
                wrapper.scaler, wrapper = None, wrapper.optimizer
            if wrapper.scaler is not scaler:
                wrapper.__setstate__({"scaler": scaler})  # It then watches for skipped steps too.

    def _lacks_ddp(self, optimizers: list[Optimizer]) -> bool:
        hidden = {id(p) for model in self._hidden_by_ddp for p in model.parameters()}
        leaves = [p for optimizer in optimizers for p in leaves_of(optimizer) if id(p) in hidden]
        if any(leaf.dtype is torch.float16 for leaf in leaves):
            raise RuntimeError(
                "fp16 parameters need master weights, which need the DDP module that prepare() "
                "returned; call scalekeeper.attach before prepare()"
            )
        return bool(leaves)

    def _free_memory(self, stock: Method, *objects: Any) -> Any:
        self._prepared, self._hidden_by_ddp = [], []
        self._plugin = None
        self._scaler.release()
        return stock(*objects)

    # The step.

    def _loss_divisor(self) -> float:
        steps: int = self._accelerator.gradient_accumulation_steps
        return steps

    def _backward(self, stock: Method, *args: Any, **kwargs: Any) -> None:
        self._expect_loss(1 if self._is_deepspeed else self._loss_divisor())  # Its engine divides.
        accelerator = self._accelerator
        kept, accelerator.scaler = accelerator.scaler, self._scaler
        try:
            with self._scaler.backward_pass():
                stock(*args, **kwargs)
        finally:
            accelerator.scaler = kept

    def _log(self, stock: Method, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        is_logged = self._accelerator.trackers and self._accelerator.is_main_process
        stock(self._with_metrics(values) if is_logged else values, *args, **kwargs)

    def _after_synchronizing(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        self.synchronize()
        return stock(*args, **kwargs)

    # Checkpoints. Under fp16, the framework saves and loads the scaler by itself.

    @property
    def _has_own_file(self) -> bool:
        return not self._scaler.framework_scales and not self._is_deepspeed

    def _write_state(self, folder: str) -> None:
        if self._has_own_file:
            Path(folder, STATE_FILE).write_text(json.dumps(self.state_dict()), encoding="utf-8")

    def _read_state(self, folder: str) -> None:
        if self._has_own_file and (path := Path(folder, STATE_FILE)).exists():
            self.load_state_dict(json.loads(path.read_bytes()))

    def _on_save_state(self, models: Any, weights: Any, folder: str) -> None:
        accelerator = self._accelerator
        on_each_node = accelerator.project_configuration.save_on_each_node
        if accelerator.is_local_main_process if on_each_node else accelerator.is_main_process:
            self._write_state(folder)

    def _on_load_state(self, models: Any, folder: str) -> None:
        self._read_state(folder)
