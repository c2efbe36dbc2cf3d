"""The code of docs/frameworks.md as it is written, and scalers that are assigned by hand."""

import re

import gpt2_trainer
import lightning
import pytest
import scalekeeper
from framework_job import Job, assert_trained_as_in_fp32
from framework_runs import run
from helpers import NAN, snippet
from hugging_face_runs import accelerator_for, reset_accelerate, trainer_for
from lightning_runs import fabric_for, module_for
from torch.utils.data import DataLoader


def recipe(name, **scope):
    exec(snippet("docs/frameworks.md", name), scope := scope | {"scalekeeper": scalekeeper})
    return scope


def test_the_trainers_recipe(tmp_path):
    recipe("trainer", trainer=(trainer := trainer_for(Job(tmp_path, bad=[3]))))
    assert trainer.state.log_history[-2]["scalekeeper/skips"] == 1


@pytest.mark.parametrize("name", ["accelerate", "fabric"])
def test_the_recipes_for_a_loop_of_ones_own(name, tmp_path):
    job = Job(tmp_path, bad=[0])
    target = (accelerator_for if name == "accelerate" else fabric_for)(job)
    optimizer, before = job.optimizer(job.model), job.weights()
    scope = recipe(name, accelerator=target, fabric=target, model=job.model, optimizer=optimizer)
    target.backward(scope["model"](job.data()[0]["x"][None])["loss"])
    scope["optimizer"].step()
    assert job.weights().equal(before)


def test_lightnings_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = Job(tmp_path, bad=[3])
    recipe("lightning", lightning=lightning)["trainer"].fit(module_for(job), DataLoader(job.data()))
    (log,) = tmp_path.glob("**/metrics.csv")
    assert "scalekeeper/skips" in log.read_text() and job.weights().isfinite().all()


def test_the_gpt2_example(capsys):
    reset_accelerate()
    gpt2_trainer.main(steps="40")
    theirs, ours = map(float, re.findall(r"final loss (\S+)", capsys.readouterr().out))
    assert ours == pytest.approx(theirs, rel=0.02)
    assert ours < 4


def assign(folder, **options):
    def before(target):
        scaler = scalekeeper.GradScaler("cpu", record=folder / "record.jsonl", **options)
        getattr(target, "accelerator", target).scaler = scaler

    return before


@pytest.mark.parametrize("framework", ["trainer", "accelerate"])
@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_an_assigned_scaler_is_unscaled_before_the_clip(framework, precision, tmp_path):
    job = run(framework, tmp_path, precision, options=None, before=assign(tmp_path), bad=[5])
    assert_trained_as_in_fp32(job, scaled=True)


def test_an_assigned_guard_names_the_parameter(tmp_path):
    job = Job(tmp_path)
    job.model.net[2].bias.register_hook(lambda gradient: gradient * NAN)
    assign(tmp_path, guard=True, patience=2, model=job.model)(trainer := trainer_for(job))
    with pytest.raises(scalekeeper.TrainingFailed, match=r"net\.2\.bias"):
        trainer.train()


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_in_lightnings_plugin(fused, tmp_path):
    job = Job(tmp_path, "fp16", fused=fused, bad=[5])
    scaler = scalekeeper.GradScaler("cpu", max_norm=job.max_norm, record=tmp_path / "record.jsonl")
    plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler=scaler)
    trainer = lightning.Trainer(
        accelerator="cpu", plugins=[plugin], max_steps=job.steps, default_root_dir=tmp_path
    )
    trainer.fit(module_for(job), DataLoader(job.data()))
    assert_trained_as_in_fp32(job)
