"""Pretrained models through `attach`, on one rank and on two. They are downloaded on first use."""

import lightning
import peft
import pytest
import scalekeeper
import torch
import transformers
from fast_half import FastHalf
from framework_job import Job
from helpers import NAN
from hugging_face_runs import trainer_for
from launched import on_two_ranks
from lightning_runs import lightning_trainer_for
from torch.utils.data import DataLoader

each_size = pytest.mark.parametrize("ranks", [1, 2])
SENTENCE = "The keeper of the lighthouse weighs each wave on a brass scale."


def on(ranks, job, folder):
    return [job(0, 1, folder)] if ranks == 1 else on_two_ranks(job, 2, folder)


def lora_on_distilgpt2(rank, ranks, folder):
    """The adapters are fp16 too, so they train only through master weights."""
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(SENTENCE)["input_ids"]

    def train(resume):
        transformers.set_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=32, fan_in_fan_out=True)
        model = peft.get_peft_model(base, lora, autocast_adapter_dtype=False)
        job = Job(folder, "fp16", model=model, steps=6, accumulate=2, ranks=ranks)
        trainer = trainer_for(job, gradient_checkpointing=True, save_steps=3, logging_steps=1)
        trainer.train_dataset = [{"input_ids": tokens, "labels": tokens}] * 64
        trainer.optimizer_cls_and_kwargs = torch.optim.AdamW, {"lr": 3e-3, "fused": True}
        handle = scalekeeper.attach(trainer, init_scale=256)
        with FastHalf():
            trainer.train(resume)
        adapters = torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])
        return adapters, trainer.state.log_history[:-1], handle.state_dict()

    adapters, logs, state = train(None)
    assert adapters.dtype is torch.float16
    assert logs[-1]["loss"] < 0.8 * logs[0]["loss"]
    assert logs[-1]["scalekeeper/steps"] == 6 and "scalekeeper/scale" in logs[-1]
    resumed, resumed_logs, resumed_state = train(str(folder / "checkpoint-3"))
    assert resumed_logs == logs
    assert resumed.equal(adapters)
    assert resumed_state == state
    return adapters


@each_size
def test_lora_on_distilgpt2_trains_and_resumes_exactly(ranks, tmp_path):
    first, *others = on(ranks, lora_on_distilgpt2, tmp_path)
    assert all(map(first.equal, others))


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.resnet = transformers.ResNetForImageClassification.from_pretrained(
            "microsoft/resnet-50", num_labels=2, ignore_mismatched_sizes=True
        ).train()
        self.losses = []

    def training_step(self, batch):
        loss = self.resnet(batch[0], labels=batch[1]).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        head = {"params": self.resnet.classifier.parameters(), "lr": 3e-3}
        return torch.optim.AdamW(
            [{"params": self.resnet.resnet.parameters()}, head], 1e-6, fused=True
        )


def resnet_with_a_bad_image(rank, ranks, folder):
    """It learns to tell dark noise from bright. Only the last rank meets the bad image."""
    torch.manual_seed(0)
    labels = torch.arange(4).repeat_interleave(ranks).repeat(8) % 2
    images = torch.randn(4 * ranks, 3, 32, 32).repeat(8, 1, 1, 1) + labels.view(-1, 1, 1, 1)
    images[12 * ranks - 1, 0, 0, 0] = NAN
    data = list(zip(images, labels, strict=True))[rank::ranks]
    job = Job(folder, "bf16", steps=8, ranks=ranks, max_norm=1.0)
    job.attach(trainer := lightning_trainer_for(job))
    trainer.fit(module := Classifier(), DataLoader(data, 4))
    assert all(each.isfinite().all() for each in module.state_dict().values())
    assert module.losses[-1] < 0.8 * module.losses[0], module.losses
    assert job.handle.metrics()["scalekeeper/skips"] == 1
    if rank == 0:
        assert [line["skipped"] for line in job.record()] == [n == 2 for n in range(8)]
        assert job.logs[-1]["scalekeeper/skips"] == 1
    return module.resnet.classifier[1].weight.detach()


@each_size
def test_a_resnet_survives_a_bad_image_in_bf16(ranks, tmp_path):
    first, *others = on(ranks, resnet_with_a_bad_image, tmp_path)
    assert all(map(first.equal, others))
