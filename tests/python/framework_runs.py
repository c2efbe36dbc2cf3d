"""One small training job, written for each framework as its users would, and in plain PyTorch."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest
import scalekeeper
import torch
from helpers import NAN, mlp
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

LIGHTNING_PRECISIONS = {
    "fp16": "16-mixed",
    "bf16": "bf16-mixed",
    "fp32": "32-true",
    "half": "16-true",
}


class Regression(nn.Module):
    def __init__(self, net=None):
        super().__init__()
        self.net = mlp() if net is None else net

    def forward(self, x):
        x = x.flatten(0, 1)
        prediction = self.net(x.to(next(self.parameters()).dtype))
        return {"loss": (prediction.float() - x[:, :1].float().abs()).square().mean()}


@dataclass
class Job:
    folder: Path
    precision: str = "bf16"  # Or fp16, fp32, or half for fp16 weights without autocast.
    device: str = "cpu"
    options: dict | None = field(default_factory=dict)  # None: without scalekeeper.
    model: nn.Module = field(default_factory=Regression)
    steps: int = 12
    accumulate: int = 1
    ranks: int = 1
    strategy: str = "ddp"  # Or fsdp2 or deepspeed, in a job that has a process group.
    max_norm: float = 0.5
    fused: bool = True
    bad: Any = ()  # The batches that hold a NaN.
    resume_at: int = 0
    before: Callable = lambda target: None  # Sees the target, just before attach does.
    # What came of it.
    handle: Any = None
    logs: list = field(default_factory=list)

    def __post_init__(self):
        if self.precision == "half":
            self.model.half()

    @property
    def rank(self):
        return torch.distributed.get_rank() if self.ranks > 1 else 0

    def data(self):
        count = 64 * self.accumulate * self.ranks
        x = torch.randn(count, 12, 8, generator=torch.Generator().manual_seed(0)).half().float()
        return [{"x": each * (NAN if n in self.bad else 1)} for n, each in enumerate(x)]

    def settings(self):
        """Unlike Adam, SGD shows a wrong scale or a wrong clip in the weights."""
        return {"lr": 0.05, "momentum": 0.5, "fused": self.fused}

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), **self.settings())

    def attach(self, target):
        self.before(target)
        if self.options is not None:
            record = self.folder / "record.jsonl"
            self.handle = scalekeeper.attach(target, record=record, **self.options)

    def record(self):
        lines = map(json.loads, (self.folder / "record.jsonl").read_text().splitlines())
        return [line for line in lines if "skipped" in line]

    def checkpoint(self, step):
        return self.folder / f"checkpoint-{step}"

    def weights(self):
        whole = (getattr(p, "full_tensor", p.detach)() for p in self.model.parameters())
        return torch.cat([each.detach().float().flatten().cpu() for each in whole])

    def batches(self, loader):
        """Each with whether it ends a step."""
        for n, batch in enumerate(loader):
            if self.resume_at <= n // self.accumulate < self.steps:
                yield batch, (n + 1) % self.accumulate == 0

    def deepspeed_config(self):
        return {
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 256},
            "zero_allow_untested_optimizer": True,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": self.max_norm,
            self.precision: {"enabled": True},
        }


def in_plain_fp32(job, skipped):
    """The weights, losses and norms that the job should come to, if it skips these steps."""
    plain = Job(job.folder, fused=False)
    optimizer, data = plain.optimizer(plain.model), job.data()
    losses, norms, count = [], [], job.accumulate * job.ranks
    for step in range(job.steps):
        optimizer.zero_grad()
        loss = plain.model(torch.stack([each["x"] for each in data[step * count :][:count]]))[
            "loss"
        ]
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(plain.model.parameters(), job.max_norm or 1e9).item())
        if step not in skipped:
            optimizer.step()
    return plain.weights(), losses, norms


def assert_trained_as_in_fp32(job, weights=None, scaled=False):
    record = job.record()
    skipped = {n for n, line in enumerate(record) if line["skipped"]}
    bad = {n // (job.accumulate * job.ranks) for n in job.bad}
    scaled |= job.precision in ("fp16", "half")
    assert len(record) == job.steps
    assert bad <= skipped and len(skipped - bad) <= (3 if scaled else 0)
    assert (record[-1]["loss_scale"] is not None) == scaled
    expected, losses, norms = in_plain_fp32(job, skipped)
    tolerance = {"fp32": 1e-5, "bf16": 0.06}.get(job.precision, 0.02)
    moved = (expected - Job(job.folder).weights()).norm()
    assert ((job.weights() if weights is None else weights) - expected).norm() < tolerance * moved
    for n in set(range(job.steps)) - skipped:
        assert record[n]["loss"] == pytest.approx(losses[n], rel=tolerance)
        assert record[n]["grad_norm"] == pytest.approx(norms[n], rel=2 * tolerance)


# Hugging Face.


def reset_accelerate():
    state = pytest.importorskip("accelerate.state")
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


def in_fp16(accelerator):
    """accelerate turns fp16 on only for a GPU. This is what its constructor does there."""
    accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
    accelerator.scaler = torch.amp.GradScaler("cpu")
    return accelerator


def _as_on_a_gpu(job, accelerator):
    if job.device == "cpu" and job.precision == "fp16" and job.strategy != "deepspeed":
        in_fp16(accelerator)
    if job.strategy == "fsdp2":  # It turns FSDP on only for a GPU too.
        import accelerate

        state = accelerator.state
        for each in (state, accelerate.PartialState()):
            each.distributed_type = accelerate.DistributedType.FSDP
        state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
        state.fsdp_plugin.set_mixed_precision(accelerator.mixed_precision)


def trainer_for(job, **arguments):
    transformers = pytest.importorskip("transformers")
    reset_accelerate()

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return SequentialSampler(self.train_dataset)

        def create_accelerator_and_postprocess(self):
            if hasattr(self, "accelerator"):  # Its state may have been changed, as on a GPU.
                self.accelerator.state._reset_state()
            super().create_accelerator_and_postprocess()
            _as_on_a_gpu(job, self.accelerator)
            self.is_fsdp_enabled = job.strategy == "fsdp2"

    is_deepspeed = job.strategy == "deepspeed"
    source = {"model_init": arguments.pop("model_init")} if "model_init" in arguments else {}
    defaults = {
        "max_steps": job.steps,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": job.accumulate,
        "max_grad_norm": job.max_norm,
        "lr_scheduler_type": "constant",
        "fp16": job.precision == "fp16" and (job.device != "cpu" or is_deepspeed),
        "bf16": job.precision == "bf16",
        "use_cpu": job.device == "cpu",
        "logging_steps": 4,
        "save_steps": job.steps,
        "report_to": [],
        "disable_tqdm": True,
    }
    if is_deepspeed:
        defaults["deepspeed"] = job.deepspeed_config() | {"gradient_accumulation_steps": "auto"}
    trainer = InOrder(
        **source or {"model": job.model},
        args=transformers.TrainingArguments(job.folder, **defaults | arguments),
        train_dataset=job.data(),
        optimizer_cls_and_kwargs=(torch.optim.SGD, job.settings()),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def with_trainer(job):
    job.attach(trainer := trainer_for(job))
    trainer.train(str(job.checkpoint(job.resume_at)) if job.resume_at else None)
    job.logs = [entry for entry in trainer.state.log_history if "loss" in entry]


def accelerator_for(job):
    accelerate = pytest.importorskip("accelerate")
    reset_accelerate()

    class Tracker(accelerate.tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def log(self, values, step=None):
            job.logs.append(values)

    plugin = None
    if job.strategy == "deepspeed":
        config = job.deepspeed_config() | {"gradient_accumulation_steps": job.accumulate}
        accelerate.PartialState(cpu=True)  # Only so does it count a CPU's ranks.
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
    accelerator = accelerate.Accelerator(
        cpu=job.device == "cpu" and plugin is None,
        mixed_precision=job.precision if job.precision in ("fp16", "bf16") else "no",
        gradient_accumulation_steps=job.accumulate,
        log_with=Tracker(),
        deepspeed_plugin=plugin,
    )
    accelerator.init_trackers("job")
    _as_on_a_gpu(job, accelerator)
    return accelerator


def with_accelerate(job):
    job.attach(accelerator := accelerator_for(job))
    model, optimizer, loader = accelerator.prepare(
        job.model, job.optimizer(job.model), DataLoader(job.data())
    )
    if job.resume_at:
        accelerator.load_state(job.checkpoint(job.resume_at))
    for n, (batch, _) in enumerate(job.batches(loader), 1):
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(**batch)["loss"])
            if accelerator.sync_gradients and job.max_norm:
                accelerator.clip_grad_norm_(model.parameters(), job.max_norm)
            optimizer.step()
            optimizer.zero_grad()
        if n % (4 * job.accumulate) == 0:
            accelerator.log({"loss": loss.item()})
    accelerator.save_state(job.checkpoint(job.steps))


# Lightning.


def _lightning_arguments(job, package):
    class Logger(package.loggers.Logger):
        name, version = "list", 0

        def log_metrics(self, metrics, step=None):
            job.logs.append(metrics)

        def log_hyperparams(self, *args, **kwargs):
            pass

    arguments = {"accelerator": job.device, "devices": job.ranks}
    if job.strategy == "deepspeed":
        arguments["strategy"] = package.strategies.DeepSpeedStrategy(config=job.deepspeed_config())
    elif job.strategy == "fsdp2":
        is_fabric = hasattr(package, "Fabric")
        how = {"parallelize_fn": _shard} if is_fabric else {}
        arguments["strategy"] = package.strategies.ModelParallelStrategy(
            **how, data_parallel_size=job.ranks, tensor_parallel_size=1
        )
    elif job.ranks > 1:
        arguments["strategy"] = "ddp"
    if job.device == "cpu" and job.precision == "fp16" and job.strategy == "ddp":
        arguments["plugins"] = [package.plugins.MixedPrecision("16-mixed", "cpu")]
    else:
        is_true = job.strategy == "deepspeed"
        precision = LIGHTNING_PRECISIONS[job.precision]
        arguments["precision"] = precision.replace("mixed", "true") if is_true else precision
    return arguments, Logger()


def _shard(model, mesh):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model.net, mesh=mesh["data_parallel"])
    return model


def module_for(job, base=None):
    class Module(base or pytest.importorskip("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def configure_model(self):
            if job.strategy == "fsdp2":
                _shard(self.model, self.device_mesh)

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return job.optimizer(self)

    return Module()


def lightning_trainer_for(job, package=None, **more):
    package = package or pytest.importorskip("lightning.pytorch")
    arguments, logger = _lightning_arguments(job, package)
    defaults = {
        "logger": logger,
        "max_steps": job.steps,
        "accumulate_grad_batches": job.accumulate,
        "gradient_clip_val": job.max_norm or None,
        "log_every_n_steps": 4,
        "use_distributed_sampler": False,  # It shuffles.
        "default_root_dir": job.folder,
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
    }
    return package.Trainer(**arguments | defaults | more)


def with_lightning(job):
    job.attach(trainer := lightning_trainer_for(job))
    # Lightning starts its loader afresh in a resumed epoch.
    loader = DataLoader(
        job.data()[job.resume_at * job.accumulate * job.ranks :][job.rank :: job.ranks]
    )
    path = job.checkpoint(job.resume_at) if job.resume_at else None
    trainer.fit(module_for(job), loader, ckpt_path=path)
    trainer.save_checkpoint(job.checkpoint(job.steps))


def fabric_for(job):
    package = pytest.importorskip("lightning.fabric")
    arguments, logger = _lightning_arguments(job, package)
    return package.Fabric(**arguments, loggers=logger)


def with_fabric(job):
    job.attach(fabric := fabric_for(job))
    fabric.launch()
    if job.strategy == "fsdp2":
        model = fabric.setup(job.model)
        optimizer = fabric.setup_optimizers(job.optimizer(model))
    else:
        model, optimizer = fabric.setup(job.model, job.optimizer(job.model))
    state = {"model": model, "optimizer": optimizer}
    if job.resume_at:
        fabric.load(job.checkpoint(job.resume_at), state)
    loader = fabric.setup_dataloaders(DataLoader(job.data()))
    for n, (batch, ends_step) in enumerate(job.batches(loader), 1):
        with fabric.no_backward_sync(model, enabled=not ends_step):
            loss = model(**batch)["loss"]
            fabric.backward(loss / job.accumulate)
        if ends_step:
            if job.max_norm and job.strategy != "deepspeed":
                lenient = (
                    {}
                    if job.handle and job.options.get("enabled", True)
                    else {"error_if_nonfinite": False}
                )
                fabric.clip_gradients(model, optimizer, max_norm=job.max_norm, **lenient)
            optimizer.step()
            optimizer.zero_grad()
        if n % (4 * job.accumulate) == 0:
            fabric.log("loss", loss)
    fabric.save(job.checkpoint(job.steps), state)


RUNS = {
    "trainer": with_trainer,
    "accelerate": with_accelerate,
    "lightning": with_lightning,
    "fabric": with_fabric,
}


def run(framework, folder, precision="bf16", **settings):
    folder.mkdir(exist_ok=True)
    job = Job(folder, precision, **settings)
    RUNS[framework](job)
    return job
