"""`attach` under DDP, FSDP2 and DeepSpeed in each framework, with two real processes."""

import pytest
import scalekeeper
from framework_job import Job, assert_trained_as_in_fp32
from framework_runs import RUNS, run
from launched import on_two_ranks
from torch.distributed.tensor import DTensor

each_framework = pytest.mark.parametrize("framework", RUNS)


def train_and_resume(rank, framework, folder, strategy, precision):
    # Only the second rank meets the bad batch.
    settings = {"ranks": 2, "strategy": strategy, "accumulate": 2, "bad": [13], "steps": 8}
    settings |= {"fused": strategy == "ddp", "options": {"init_scale": 256}}
    if strategy == "deepspeed" and framework in ("lightning", "fabric"):
        settings["accumulate"] = 1  # There, Lightning and DeepSpeed would both divide the loss.
    whole = run(framework, folder / "whole", precision, **settings)
    weights = whole.weights()
    assert isinstance(whole.model.net[0].weight, DTensor) == (strategy == "fsdp2")
    assert (whole.handle._plugin is not None) == (strategy == "deepspeed")
    if rank == 0:
        assert_trained_as_in_fp32(whole, weights)
        assert whole.logs[-1]["scalekeeper/steps"] == 8
    run(framework, folder, precision, **settings | {"steps": 4})
    resumed = run(framework, folder, precision, **settings, resume_at=4)
    assert resumed.weights().equal(weights)
    assert resumed.handle.metrics() == whole.handle.metrics()
    return weights, whole.handle.metrics()


@each_framework
@pytest.mark.parametrize(
    ("strategy", "precision"),
    [
        ("ddp", "fp16"),
        ("ddp", "bf16"),
        ("ddp", "half"),
        ("fsdp2", "bf16"),
        ("deepspeed", "fp16"),
    ],
)
def test_ranks_train_as_one_and_resume(framework, strategy, precision, tmp_path):
    first, second = on_two_ranks(train_and_resume, framework, tmp_path, strategy, precision)
    assert first[0].equal(second[0]) and first[1] == second[1]


def fail(rank, framework, folder, strategy):
    job = Job(folder, options={"patience": 3}, ranks=2, strategy=strategy, bad=range(1, 99, 2))
    with pytest.raises(scalekeeper.TrainingFailed) as caught:
        RUNS[framework](job)
    return caught.value.cause, caught.value.step


@each_framework
@pytest.mark.parametrize("strategy", ["ddp", "deepspeed"])
def test_one_ranks_bad_losses_stop_both(framework, strategy, tmp_path):
    assert on_two_ranks(fail, framework, tmp_path, strategy) == [("nonfinite_loss", 3)] * 2


def train_with_an_assigned_scaler(rank, framework, folder):
    job = Job(folder, "fp16", options=None, ranks=2, strategy="deepspeed", bad=[13], steps=8)
    record = folder / "record.jsonl"
    scaler = scalekeeper.GradScaler("cpu", 256, model=job.model, replay=True, record=record)
    job.before = lambda target: setattr(getattr(target, "accelerator", target), "scaler", scaler)
    RUNS[framework](job)
    if rank == 0:
        assert_trained_as_in_fp32(job)
    return scaler.metrics()["scalekeeper/steps"], scaler.last_step.skipped


@pytest.mark.parametrize("framework", ["trainer", "accelerate"])
def test_a_scaler_that_is_assigned_by_hand_serves_deepspeed(framework, tmp_path):
    assert on_two_ranks(train_with_an_assigned_scaler, framework, tmp_path) == [(8, False)] * 2
