"""The job, written for the Trainer and for accelerate as their users would."""

import pytest
import torch
from torch.utils.data import DataLoader, SequentialSampler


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
