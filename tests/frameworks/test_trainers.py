"""The recipes of docs/frameworks.md, run as they are written."""

import re

import gpt2_trainer
import lightning
import pytest
import scalekeeper
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from helpers import NAN, loss_of, mlp, snippet


def recipe(name, **scope):
    scope |= {"scalekeeper": scalekeeper, "device": "cpu"}
    exec(snippet("docs/frameworks.md", name), scope)
    return scope


def in_fp16(accelerator):
    """accelerate turns fp16 on only for a GPU."""
    accelerator.native_amp = True
    accelerator.state._mixed_precision = "fp16"
    return accelerator


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_accelerate(tmp_path):
    accelerator, model = in_fp16(Accelerator(cpu=True)), mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    scope = recipe("accelerate", accelerator=accelerator, model=model, optimizer=optimizer)
    skipped = []
    for step in range(60):
        accelerator.backward(loss_of(scope["model"], step) * (NAN if step == 40 else 1))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        scope["optimizer"].step()
        scope["optimizer"].zero_grad()
        skipped.append(accelerator.optimizer_step_was_skipped)
    assert skipped[10:] == [step == 40 for step in range(10, 60)]
    assert loss_of(model, 0) < loss_of(mlp(), 0) / 2
    accelerator.save_state(tmp_path)
    saved = accelerator.scaler.state_dict()
    accelerator.scaler.reset()
    accelerator.load_state(tmp_path)
    assert accelerator.scaler.state_dict() == saved


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.factor = 1

    def forward(self, seed):
        return {"loss": loss_of(self.net, seed[0].item()) * self.factor}


def test_the_hugging_face_trainer_trains_resumes_and_stops(tmp_path):
    def trainer_for(model, steps):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=steps,
            save_steps=30,
            learning_rate=0.02,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        data = [{"seed": seed} for seed in range(64)]
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        in_fp16(trainer.accelerator)
        return recipe("trainer", trainer=trainer)["trainer"]

    trainer_for(model := Regression(), 30).train()
    assert loss_of(model.net, 0) < loss_of(mlp(), 0) / 2
    model.factor = NAN
    with pytest.raises(scalekeeper.TrainingFailed, match=r'step 38: .*"net\.0\.weight"'):
        trainer_for(model, 60).train(resume_from_checkpoint=True)


def test_the_gpt2_example(capsys):
    gpt2_trainer.main(steps="40")
    theirs, ours = map(float, re.findall(r"final loss (\S+)", capsys.readouterr().out))
    assert ours == pytest.approx(theirs, rel=0.02)
    assert ours < 4


class Module(lightning.LightningModule):
    def __init__(self, fused):
        super().__init__()
        self.model, self.fused = Regression(), fused

    def training_step(self, batch):
        return self.model(batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01, fused=self.fused)


@pytest.mark.parametrize("fused", [False, True])
def test_lightning_trains_resumes_and_stops(fused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = torch.utils.data.DataLoader(range(40))
    trainer = recipe("lightning", lightning=lightning, epochs=1)["trainer"]
    trainer.fit(module := Module(fused), data)
    assert loss_of(module.model.net, 0) < loss_of(mlp(), 0) / 2
    trainer.save_checkpoint("last.ckpt")
    module.model.factor = NAN
    resumed = recipe("lightning", lightning=lightning, epochs=2)["trainer"]
    with pytest.raises(scalekeeper.TrainingFailed, match=r"step 48: .*nonfinite_loss"):
        resumed.fit(module, data, ckpt_path="last.ckpt")
