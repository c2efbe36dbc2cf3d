"""The job, written for Lightning and for Fabric as their users would."""

import pytest
from torch.utils.data import DataLoader

LIGHTNING_PRECISIONS = {
    "fp16": "16-mixed",
    "bf16": "bf16-mixed",
    "fp32": "32-true",
    "half": "16-true",
}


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
