"""Optimizers and models that were not given to accelerate's `prepare` or Fabric's `setup`."""

import pytest
import scalekeeper
import torch
from framework_job import Job, Regression
from helpers import NAN
from hugging_face_runs import accelerator_for
from lightning_runs import fabric_for
from origin_models import Loud, inputs, network
from torch import nn

each_framework = pytest.mark.parametrize("framework", ["accelerate", "fabric"])


class Loop:
    """The job's model is prepared, and `extra` is a weight whose optimizer is not."""

    def __init__(self, framework, folder, precision, **options):
        self.job = job = Job(folder, precision, options={"init_scale": 64, **options})
        is_fabric = framework == "fabric"
        self.target = (fabric_for if is_fabric else accelerator_for)(job)
        job.attach(self.target)
        self.raw = job.optimizer(job.model)
        prepare = self.target.setup if is_fabric else self.target.prepare
        self.model, self.optimizer = prepare(job.model, self.raw)
        self.extra = nn.Parameter(torch.zeros(1))

    def backward(self, more=0, factor=1):
        self.optimizer.zero_grad()
        self.extra.grad = None
        self.target.backward(self.model(self.job.data()[0]["x"][None])["loss"] * factor + more)


@each_framework
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("bad", [0, 2])
def test_a_bad_step_of_another_optimizer_is_skipped(framework, fused, bad, tmp_path):
    loop = Loop(framework, tmp_path, "bf16")
    other = torch.optim.SGD([loop.extra], 1, fused=fused)
    for step in range(4):
        loop.backward(loop.extra.sum() * (NAN if step == bad else 1))
        loop.optimizer.step()
        other.step()
        assert loop.extra.grad is not None
    assert loop.extra == -3 and len(loop.job.record()) == 4


def test_another_optimizer_that_only_skips_stops_the_run(tmp_path):
    loop = Loop("accelerate", tmp_path, "bf16", patience=3)
    other = torch.optim.SGD([loop.extra], 1)
    loop.extra.register_hook(lambda gradient: gradient * NAN)
    with pytest.raises(scalekeeper.TrainingFailed):
        for _ in range(3):
            loop.backward(loop.extra.sum())
            loop.optimizer.step()
            other.step()


@each_framework
@pytest.mark.parametrize("precision", ["fp16", "half"])
@pytest.mark.parametrize("with_closure", [False, True])
def test_a_step_on_scaled_gradients_is_refused(framework, precision, with_closure, tmp_path):
    loop = Loop(framework, tmp_path, precision)
    other = torch.optim.SGD([loop.extra], 1)
    with pytest.raises(RuntimeError, match="SGD is stepping on gradients that are still"):
        for _ in range(2):
            if with_closure:
                other.step(lambda: loop.backward(loop.extra.sum()))
            else:
                loop.backward(loop.extra.sum())
                other.step()


@each_framework
def test_an_optimizer_with_a_backward_pass_of_its_own_is_left_alone(framework, tmp_path):
    """As a GAN's discriminator, it also gets gradients from the framework, and clears them."""
    loop = Loop(framework, tmp_path, "fp16")
    other = torch.optim.SGD([loop.extra], 1)
    for _ in range(4):
        loop.backward(loop.extra.sum())
        loop.optimizer.step()
        other.zero_grad(set_to_none=False)
        loop.extra.sum().backward()
        other.step()
    assert loop.extra == -4


@each_framework
def test_an_optimizer_that_was_unscaled_by_hand_is_served(framework, tmp_path):
    loop = Loop(framework, tmp_path, "fp16")
    other = torch.optim.SGD([loop.extra], 1)
    for factor in (1, NAN, 1, 1):
        loop.backward(loop.extra.sum() * factor)
        loop.job.handle.unscale_(other)
        loop.optimizer.step()
        other.step()
    assert loop.extra == -3


@each_framework
@pytest.mark.parametrize("in_place", [False, True])
def test_gradients_that_the_user_has_written_are_the_users_affair(framework, in_place, tmp_path):
    loop = Loop(framework, tmp_path, "fp16")
    other = torch.optim.SGD([loop.extra], 1)
    for _ in range(4):
        loop.backward(loop.extra.sum())
        loop.optimizer.step()
        loop.extra.grad = loop.extra.grad.fill_(1) if in_place else torch.ones_like(loop.extra)
        other.step()
    assert loop.extra == -4


@each_framework
@pytest.mark.parametrize("precision", ["bf16", "fp16", "half"])
def test_stepping_the_optimizer_that_was_given_and_not_its_wrapper(framework, precision, tmp_path):
    def train(folder, which):
        folder.mkdir()
        loop = Loop(framework, folder, precision)
        for factor in (1, NAN, 1, 1):
            loop.backward(factor=factor)
            if precision != "bf16":
                loop.job.handle.unscale_(loop.raw)
            getattr(loop, which).step()
        return loop.job.weights(), [line["skipped"] for line in loop.job.record()]

    bypassed, usual = train(tmp_path / "a", "raw"), train(tmp_path / "b", "optimizer")
    assert bypassed[0].equal(usual[0]) and bypassed[1] == usual[1] == [False, True, False, False]


def with_statistics():
    return nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8))


@each_framework
@pytest.mark.parametrize("case", ["alone", "beside another", "prepared without an optimizer"])
def test_the_statistics_of_any_trained_model_are_guarded(framework, case, tmp_path):
    job, first = Job(tmp_path, "fp32"), with_statistics()
    is_fabric = framework == "fabric"
    job.attach(target := (fabric_for if is_fabric else accelerator_for)(job))
    prepare_model = target.setup_module if is_fabric else target.prepare
    last = nn.Identity() if case == "alone" else prepare_model(Regression().net)
    if case == "prepared without an optimizer":
        prepare_model(first)
        trained = last
    else:
        trained = nn.ModuleList([first, last])
    optimizer = (target.setup_optimizers if is_fabric else target.prepare)(job.optimizer(trained))
    for factor in (1, NAN, 1):
        optimizer.zero_grad()
        target.backward(last(first(job.data()[0]["x"] * factor)).mean())
        optimizer.step()
    assert first[0].running_mean.isfinite().all() and first[0].num_batches_tracked == 2


def test_another_model_does_not_change_the_names_in_the_trained_one(tmp_path):
    job = Job(tmp_path, "fp16", model=network(Loud), options={"rescue": True})
    job.attach(accelerator := accelerator_for(job))
    teacher, model, optimizer = accelerator.prepare(
        with_statistics(), job.model, job.optimizer(job.model)
    )
    accelerator.backward(model(teacher(inputs()).detach()).mean())
    optimizer.step()
    assert job.handle.fp32_modules == ["middle.up"]
