"""Origins, buffers and rescue through `attach`, which finds the model by itself."""

from collections import OrderedDict

import pytest
import scalekeeper
import torch
from framework_job import Job, Regression
from framework_runs import RUNS, run
from helpers import warnings_logged
from torch import nn

each_framework = pytest.mark.parametrize("framework", RUNS)


def network(middle):
    torch.manual_seed(0)
    layers = OrderedDict(first=nn.Linear(8, 16), middle=middle(), last=nn.Linear(16, 1))
    return Regression(nn.Sequential(layers))


class Loud(nn.Module):
    """`up` gives values past fp16's range, and a norm brings them back."""

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 16)
        with torch.no_grad():
            self.up.weight.mul_(2e3)

    def forward(self, x):
        return nn.functional.layer_norm(self.up(x * 100).float(), (16,))


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


@each_framework
@pytest.mark.parametrize(
    ("precision", "middle", "module", "kind"),
    [("fp16", Loud, "net.middle.up", "overflow"), ("bf16", Root, "net.middle", "invalid")],
)
def test_a_failure_has_its_origin(framework, precision, middle, module, kind, tmp_path):
    with pytest.raises(scalekeeper.TrainingFailed) as caught:
        RUNS[framework](Job(tmp_path, precision, model=network(middle), options={"patience": 6}))
    assert caught.value.origin.module.endswith(module) and caught.value.origin.kind == kind


@each_framework
def test_one_bad_batch_is_located_and_kept_out_of_the_statistics(framework, tmp_path):
    model = network(lambda: nn.BatchNorm1d(16))
    with warnings_logged() as said:
        run(framework, tmp_path, "bf16", model=model, bad=[5], options={"replay": True})
    assert model.net.middle.running_mean.isfinite().all()
    assert model.net.middle.num_batches_tracked == 11
    assert any("input" in message for message in said), said


@each_framework
def test_a_rescue_trains_on_and_outlasts_a_resume(framework, tmp_path):
    def rescued(folder, **settings):
        options = {"rescue": True}
        return run(framework, folder, "fp16", model=network(Loud), options=options, **settings)

    whole = rescued(tmp_path / "whole", steps=24)
    assert any("net.middle" in name for name in whole.handle.fp32_modules)
    assert not whole.handle.last_step.skipped
    rescued(tmp_path, steps=16)
    resumed = rescued(tmp_path, steps=24, resume_at=16)
    assert resumed.handle.fp32_modules == whole.handle.fp32_modules
    assert resumed.weights().equal(whole.weights())
