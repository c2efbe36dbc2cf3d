"""`attach` in each framework's own fp16 and bf16, which they turn on only for a GPU."""

import pytest
import scalekeeper
import torch
from framework_runs import RUNS, Job, accelerator_for, assert_trained_as_in_fp32, run
from helpers import no_waiting
from scalekeeper import _native

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real card"),
]
each_framework = pytest.mark.parametrize("framework", RUNS)


@each_framework
@pytest.mark.parametrize(
    ("precision", "fused"),
    [("fp16", True), ("fp16", False), ("bf16", True), ("bf16", False), ("half", True)],
)
def test_it_trains_as_fp32_does_without_the_bad_batch(framework, precision, fused, tmp_path):
    job = run(framework, tmp_path, precision, device="cuda", fused=fused, accumulate=2, bad=[11])
    assert_trained_as_in_fp32(job)
    assert job.logs[-1]["scalekeeper/steps"] == job.steps


@each_framework
@pytest.mark.parametrize("precision", ["fp16", "bf16", "half"])
def test_a_resumed_run_is_the_same_run(framework, precision, tmp_path):
    whole = run(framework, tmp_path / "whole", precision, device="cuda", bad=[3])
    run(framework, tmp_path, precision, device="cuda", bad=[3], steps=6)
    resumed = run(framework, tmp_path, precision, device="cuda", bad=[3], resume_at=6)
    assert resumed.weights().equal(whole.weights())
    assert resumed.handle.state_dict() == whole.handle.state_dict()


@each_framework
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_checkpoint_opens_without_the_line(framework, precision, tmp_path):
    first = run(framework, tmp_path, precision, device="cuda", steps=6)
    # Lightning by itself does not clip for a fused optimizer.
    stock = run(
        framework, tmp_path, precision, device="cuda", resume_at=6, options=None, max_norm=0
    )
    assert stock.weights().isfinite().all() and not stock.weights().equal(first.weights())


@each_framework
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_failure_in_the_last_step_is_raised(framework, precision, tmp_path):
    job = Job(tmp_path, precision, "cuda", {"patience": 3}, bad=range(9, 12))
    with pytest.raises(scalekeeper.TrainingFailed) as caught:
        RUNS[framework](job)
    assert (caught.value.cause, caught.value.step) == ("nonfinite_loss", 12)
    assert job.weights().isfinite().all()
    assert not job.checkpoint(12).exists()


@each_framework
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_only_steps_that_log_wait_for_the_scaler(framework, precision, tmp_path):
    waits = []
    job = Job(tmp_path, precision, "cuda", steps=20)
    job.model.register_forward_pre_hook(lambda *_: waits.append(_native.host_waits()))
    RUNS[framework](job)
    assert waits[12] == waits[15] and waits[16] == waits[19]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_accelerate_clips_to_true_gradients_without_a_wait(precision, tmp_path):
    job = Job(tmp_path, precision, "cuda", {"init_scale": 256})
    job.attach(accelerator := accelerator_for(job))
    model, optimizer = accelerator.prepare(job.model, job.optimizer(job.model))
    x = job.data()[0]["x"][None].cuda()

    def step():
        accelerator.backward(model(x)["loss"])
        norm = accelerator.clip_grad_norm_(model.parameters(), 0.01)
        clipped = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        return norm, clipped

    for _ in range(8):
        step()
    with no_waiting():
        norm, clipped = step()
    assert norm.item() == pytest.approx(job.handle.last_step.grad_norm) and norm > 0.1
    assert clipped.item() == pytest.approx(0.01, rel=1e-3)
