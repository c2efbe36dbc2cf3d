"""What is particular to the Trainer and to accelerate."""

import gc
import weakref

import pytest
import scalekeeper
import torch
import transformers
from framework_job import Job, Regression, assert_trained_as_in_fp32, in_plain_fp32
from framework_runs import run
from helpers import NAN
from hugging_face_runs import accelerator_for, trainer_for
from torch.nn.utils import get_total_norm

each_precision = pytest.mark.parametrize("precision", ["fp16", "bf16"])


def norm_of_gradients(model):
    return get_total_norm([p.grad for p in model.parameters()]).item()


# The Trainer.


@each_precision
@pytest.mark.parametrize("max_norm", [0.05, 0])
def test_the_trainers_logs_agree_with_the_record(precision, max_norm, tmp_path):
    job = Job(tmp_path, precision, options={"init_scale": 64}, accumulate=3, max_norm=max_norm)
    job.attach(trainer := trainer_for(job, logging_steps=1))
    trainer.train()
    norms = in_plain_fp32(job, ())[2]
    for entry, line, norm in zip(trainer.state.log_history[:-1], job.record(), norms, strict=True):
        assert entry["loss"] == pytest.approx(line["loss"], rel=1e-3)
        assert entry["grad_norm"] == pytest.approx(norm, rel=0.1)


@pytest.mark.parametrize("reader", ["callback", "optimizer hook"])
def test_a_hook_reads_true_and_clipped_gradients(reader, tmp_path):
    job, seen = Job(tmp_path, "fp16", options={"init_scale": 64}, max_norm=0.01), []

    class Callback(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            seen.append(norm_of_gradients(job.model))

    job.attach(trainer := trainer_for(job))
    if reader == "callback":
        trainer.add_callback(Callback)
    else:
        trainer.create_optimizer().register_step_pre_hook(
            lambda *_: Callback().on_pre_optimizer_step()
        )
    trainer.train()
    assert seen == pytest.approx([0.01] * 12, rel=1e-3)


def test_without_a_hook_the_fused_optimizer_unscales_and_clips(tmp_path):
    job = Job(tmp_path, "fp16", options={"init_scale": 64})
    job.attach(trainer := trainer_for(job))
    given = []
    trainer.create_optimizer().register_step_post_hook(
        lambda optimizer, *_: given.append(hasattr(optimizer, "grad_scale"))
    )
    trainer.train()
    assert given == [True] * 12


@pytest.mark.parametrize("precision", ["fp16", "bf16", "half"])
def test_auto_find_batch_size(precision, tmp_path):
    def run_out_of_memory(model, args, kwargs):
        if len(kwargs["x"]) > 1:
            raise RuntimeError("CUDA out of memory.")

    job = Job(tmp_path, precision)
    job.model.register_forward_pre_hook(run_out_of_memory, with_kwargs=True)
    trainer = trainer_for(job, auto_find_batch_size=True, per_device_train_batch_size=3)
    job.attach(trainer)
    trainer.train()
    assert_trained_as_in_fp32(job)


@each_precision
def test_each_trial_of_a_search_starts_afresh(precision, tmp_path):
    models = []

    def model_init():
        models.append(weakref.ref(model := Regression()))
        return model

    job = Job(tmp_path, precision, bad=[2], steps=4)
    job.attach(trainer := trainer_for(job, model_init=model_init))
    trainer.evaluate = dict
    trainer.hyperparameter_search(
        lambda trial: {"max_grad_norm": trial.suggest_float("max_grad_norm", 0.1, 1)},
        compute_objective=lambda metrics: 0.0,
        n_trials=3,
        backend="optuna",
    )
    assert [line["step"] for line in job.record()] == [1, 2, 3, 4] * 3
    assert all(line["skipped"] for line in job.record()[2::4])
    gc.collect()
    assert [model() is None for model in models[1:]] == [True, True, False]


def test_an_fp16_run_resumes_in_bf16(tmp_path):
    run("trainer", tmp_path, "fp16", steps=6)
    assert run("trainer", tmp_path, "bf16", resume_at=6).handle.metrics()["scalekeeper/steps"] == 6


def test_an_optimizer_that_steps_in_the_backward_pass_is_refused(tmp_path):
    trainer = trainer_for(Job(tmp_path), optim="lomo")
    with pytest.raises(ValueError, match="lomo steps during the backward pass"):
        scalekeeper.attach(trainer)


# accelerate.


def prepared(folder, precision, **settings):
    job = Job(folder, precision, options={"init_scale": 64}, **settings)
    job.attach(accelerator := accelerator_for(job))
    model, optimizer = accelerator.prepare(job.model, job.optimizer(job.model))
    return job, accelerator, optimizer, lambda: model(job.data()[0]["x"][None])["loss"]


@pytest.mark.parametrize("precision", ["fp16", "bf16", "half"])
@pytest.mark.parametrize("way", ["whole", "part", "after unscaling", "largest"])
def test_gradients_are_true_after_clipping(precision, way, tmp_path):
    job, accelerator, optimizer, loss = prepared(tmp_path, precision)
    plain = Regression()
    plain(job.data()[0]["x"][None])["loss"].backward()
    accelerator.backward(loss())
    if way == "after unscaling":
        accelerator.unscale_gradients()
    count, kind = 2 if way == "part" else 4, torch.inf if way == "largest" else 2
    norm = accelerator.clip_grad_norm_(list(job.model.parameters())[:count], 0.01, kind)
    expected = torch.nn.utils.clip_grad_norm_(list(plain.parameters())[:count], 0.01, kind)
    assert norm.item() == pytest.approx(expected.item(), rel=0.05)
    assert norm_of_gradients(job.model) == pytest.approx(norm_of_gradients(plain), rel=0.05)
    optimizer.step()
    assert not accelerator.optimizer_step_was_skipped


@each_precision
def test_clipping_does_not_spread_one_optimizers_nan_to_another(precision, tmp_path):
    job = Job(tmp_path, precision)
    job.attach(accelerator := accelerator_for(job))
    good, bad = (torch.nn.Parameter(torch.zeros(1)) for _ in range(2))
    bad.register_hook(lambda gradient: gradient * NAN)
    optimizers = accelerator.prepare(torch.optim.SGD([good], 1), torch.optim.SGD([bad], 1))
    accelerator.backward((good + bad).sum())
    accelerator.clip_grad_norm_([good, bad], 1)
    for optimizer in optimizers:
        optimizer.step()
    assert good.isfinite() and bad == 0


@each_precision
def test_clipping_in_every_micro_batch_checks_once_a_step(precision, tmp_path):
    job, accelerator, optimizer, loss = prepared(tmp_path, precision, accumulate=3)
    for _ in range(6):
        with accelerator.accumulate():
            accelerator.backward(loss())
            assert 0.05 < accelerator.clip_grad_norm_(job.model.parameters(), 0.01) < 2
            optimizer.step()
            optimizer.zero_grad()
    assert len(job.record()) == 2


def test_clipping_scaled_gradients_by_other_means_is_refused(tmp_path):
    job, accelerator, optimizer, loss = prepared(tmp_path, "half")
    accelerator.backward(loss())
    job.handle.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(job.model.parameters(), 1)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.backward(loss())
    torch.nn.utils.clip_grad_norm_(job.model.parameters(), 1)
    with pytest.raises(RuntimeError, match="changed while they were still scaled"):
        optimizer.step()


def test_a_loss_that_fp16_parameters_got_unscaled_is_refused(tmp_path):
    _, _, optimizer, loss = prepared(tmp_path, "half")
    loss().backward()
    with pytest.raises(RuntimeError, match="did not go through the framework"):
        optimizer.step()


@each_precision
def test_attaching_after_prepare(precision, tmp_path):
    job = Job(tmp_path, precision)
    accelerator = accelerator_for(job)
    model, optimizer = accelerator.prepare(job.model, job.optimizer(job.model))
    job.attach(accelerator)
    accelerator.backward(model(job.data()[0]["x"][None])["loss"] * NAN)
    optimizer.step()
    assert accelerator.optimizer_step_was_skipped and job.handle.last_step.skipped


def test_settings_of_the_frameworks_scaler_are_kept(tmp_path):
    accelerator = accelerator_for(Job(tmp_path, "fp16"))
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=5)
    assert scalekeeper.attach(accelerator).get_scale() == 8
    assert accelerator.scaler.get_growth_interval() == 5


def test_what_would_go_unchecked_is_refused(tmp_path):
    job = Job(tmp_path)
    job.attach(accelerator := accelerator_for(job))
    model = accelerator.prepare(job.model)
    with pytest.raises(RuntimeError, match="has been given no optimizer"):
        accelerator.backward(model(job.data()[0]["x"][None])["loss"])
    with pytest.raises(ValueError, match="LBFGS computes gradients during its step"):
        accelerator.prepare(torch.optim.LBFGS(model.parameters()))


def test_free_memory_frees_the_model(tmp_path):
    job = Job(tmp_path, "half")
    job.attach(accelerator := accelerator_for(job))
    model, optimizer = accelerator.prepare(job.model, job.optimizer(job.model))
    accelerator.backward(model(job.data()[0]["x"][None])["loss"])
    optimizer.step()
    weight, job.model = weakref.ref(model.net[0].weight), None
    del model, optimizer
    accelerator.free_memory()
    gc.collect()
    assert weight() is None and job.handle.metrics()["scalekeeper/steps"] == 1
