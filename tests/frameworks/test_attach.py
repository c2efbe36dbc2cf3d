"""What `attach` does in every framework."""

import pytest
import scalekeeper
import torch
from framework_job import Job, assert_trained_as_in_fp32
from framework_runs import RUNS, run
from helpers import NAN

each_framework = pytest.mark.parametrize("framework", RUNS)
each_precision = pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32", "half"])


@each_framework
@each_precision
@pytest.mark.parametrize(("fused", "max_norm"), [(True, 0.5), (False, 0.5), (True, 0)])
def test_it_trains_as_fp32_does_without_the_bad_batch(
    framework, precision, fused, max_norm, tmp_path
):
    job = run(
        framework, tmp_path, precision, fused=fused, max_norm=max_norm, accumulate=2, bad=[11]
    )
    assert_trained_as_in_fp32(job)
    assert [entry["scalekeeper/steps"] for entry in job.logs] == [4, 8, 12]
    assert job.logs[-1]["scalekeeper/skips"] == sum(line["skipped"] for line in job.record())
    assert ("scalekeeper/scale" in job.logs[-1]) == (precision in ("fp16", "half"))


@each_framework
@each_precision
def test_a_resumed_run_is_the_same_run(framework, precision, tmp_path):
    whole = run(framework, tmp_path / "whole", precision, bad=[3])
    run(framework, tmp_path, precision, bad=[3], steps=6)
    resumed = run(framework, tmp_path, precision, bad=[3], resume_at=6)
    assert resumed.weights().equal(whole.weights())
    assert resumed.handle.state_dict() == whole.handle.state_dict()


@each_framework
@each_precision
@pytest.mark.parametrize("attached_first", [True, False])
def test_checkpoints_open_with_and_without_the_line(framework, precision, attached_first, tmp_path):
    before, after = ({}, None) if attached_first else (None, {})
    first = run(framework, tmp_path, precision, fused=False, steps=6, options=before)
    second = run(framework, tmp_path, precision, fused=False, resume_at=6, options=after)
    whole = run(framework, tmp_path / "whole", precision, fused=False)
    assert (second.weights() - whole.weights()).norm() < (first.weights() - whole.weights()).norm()


@each_framework
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_nan_gradient_is_named_before_clipping_spreads_it(framework, precision, tmp_path):
    job = Job(tmp_path, precision, options={"patience": 2, "init_scale": 1, "min_scale": 1})
    job.model.net[2].bias.register_hook(lambda gradient: gradient * NAN)
    with pytest.raises(scalekeeper.TrainingFailed, match=r"net\.2\.bias"):
        RUNS[framework](job)
    assert job.weights().equal(Job(tmp_path).weights())
    assert job.handle.state == "failed" and job.handle.last_step.skipped
    job.handle.reset()
    assert job.handle.state != "failed"


@each_framework
def test_max_norm_clips_where_the_framework_does_not(framework, tmp_path):
    job = run(framework, tmp_path, "fp32", max_norm=0, options={"max_norm": 0.1})
    job.max_norm = 0.1
    assert_trained_as_in_fp32(job)


@each_framework
def test_a_disabled_scaler_leaves_the_framework_as_it_is(framework, tmp_path):
    job = run(framework, tmp_path / "disabled", "fp16", fused=False, options={"enabled": False})
    stock = run(framework, tmp_path, "fp16", fused=False, options=None)
    assert job.weights().equal(stock.weights())


@each_framework
def test_mistakes_are_refused_at_once(framework, tmp_path):
    def attach_badly(target):
        with pytest.raises(TypeError, match="patients"):
            scalekeeper.attach(target, patients=3)
        with pytest.raises(ValueError, match="max_norm"):
            scalekeeper.attach(target, max_norm=-1)
        scalekeeper.attach(target)

    with pytest.raises(RuntimeError, match="already attached"):
        run(framework, tmp_path, before=attach_badly)


def test_another_target_is_refused():
    with pytest.raises(TypeError, match="the target is a Linear"):
        scalekeeper.attach(torch.nn.Linear(1, 1))
