"""What is particular to Lightning's Trainer and to Fabric."""

import pickle

import lightning
import pytest
import pytorch_lightning
import scalekeeper
import torch
from framework_job import Job, assert_trained_as_in_fp32, in_plain_fp32
from helpers import warnings_logged
from lightning_runs import fabric_for, lightning_trainer_for, module_for
from torch.utils.data import DataLoader

each_precision = pytest.mark.parametrize("precision", ["fp16", "bf16", "half"])


def fit(job, module, package=None, **arguments):
    job.attach(trainer := lightning_trainer_for(job, package, **arguments))
    trainer.fit(module, DataLoader(job.data()))
    return trainer


def test_the_standalone_package(tmp_path):
    job = Job(tmp_path, bad=[3])
    trainer = fit(job, module_for(job, pytorch_lightning.LightningModule), pytorch_lightning)
    assert_trained_as_in_fp32(job)
    assert trainer.callback_metrics["scalekeeper/skips"] == 1


@each_precision
@pytest.mark.parametrize("reader", ["module", "callback"])
def test_a_hook_reads_true_gradients_before_they_are_clipped(precision, reader, tmp_path):
    job, seen = Job(tmp_path, precision, options={"init_scale": 64}, max_norm=0.05), []

    def on_before_optimizer_step(*_):
        seen.append(torch.nn.utils.get_total_norm([p.grad for p in job.model.parameters()]).item())

    module, callback = module_for(job), lightning.Callback()
    owner = module if reader == "module" else callback
    owner.on_before_optimizer_step = on_before_optimizer_step
    fit(job, module, callbacks=[callback])
    assert seen == pytest.approx(in_plain_fp32(job, ())[2], rel=0.1)
    assert_trained_as_in_fp32(job)


@each_precision
def test_manual_optimization(precision, tmp_path):
    job = Job(tmp_path, precision, bad=[3])
    module = module_for(job)

    def training_step(batch):
        optimizer = module.optimizers()
        optimizer.zero_grad()
        module.manual_backward(job.model(**batch)["loss"])
        module.clip_gradients(optimizer, job.max_norm, "norm")
        optimizer.step()

    module.automatic_optimization, module.training_step = False, training_step
    fit(job, module, gradient_clip_val=None)
    assert_trained_as_in_fp32(job)


@each_precision
def test_two_optimizers_that_are_toggled(precision, tmp_path):
    class Game(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.players = torch.nn.ParameterList([torch.zeros(1), torch.zeros(1)])

        def training_step(self, batch):
            for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
                with self.toggled_optimizer(optimizer):
                    self.manual_backward(sign * sum(self.players).float().sum() / 64)
                    optimizer.step()
                    optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD([each], 1) for each in self.players]

    fit(Job(tmp_path, precision, steps=8, max_norm=0), game := Game())
    assert [each.item() * 64 for each in game.players] == [-4, 4]


@each_precision
def test_clipping_by_value_does_not_hide_an_inf(precision, tmp_path):
    job = Job(tmp_path, precision, steps=2)
    before = job.weights()
    job.model.net[2].bias.register_hook(lambda gradient: gradient + torch.inf)
    fit(job, module_for(job), gradient_clip_algorithm="value")
    assert job.weights().equal(before)


@each_precision
def test_a_batch_that_is_left_out_is_no_step(precision, tmp_path):
    job = Job(tmp_path, precision)
    module = module_for(job)
    module.training_step = lambda batch: (
        job.model(**batch)["loss"] if module.global_step % 2 else None
    )
    fit(job, module)
    assert len(job.record()) == 6


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_weight_averaging_renews_the_statistics_and_takes_no_step(precision, tmp_path):
    job = Job(tmp_path, precision)
    module = module_for(job)
    module.norm = torch.nn.BatchNorm1d(1, affine=False)
    averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)
    trainer = fit(job, module, callbacks=[averaging], max_epochs=2, max_steps=-1)
    assert trainer.current_epoch == 3
    assert len(job.record()) == 2 * len(job.data())
    assert all(map(torch.equal, module.parameters(), averaging._average_model.parameters()))


def module_with_statistics(job, leaves_out=False):
    module = module_for(job)
    module.norm = torch.nn.BatchNorm1d(12, affine=False)

    def training_step(batch):
        loss = module.model(module.norm(batch["x"]) + module.norm(batch["x"]))["loss"]
        return None if leaves_out and loss.isnan() else loss

    module.training_step = training_step
    return module


@pytest.mark.parametrize("bad", [0, 30, 63])
def test_weight_averaging_keeps_a_bad_batch_out_of_the_statistics(bad, tmp_path):
    job = Job(tmp_path, "fp32", bad=[bad])
    averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)
    fit(
        job,
        module := module_with_statistics(job),
        callbacks=[averaging],
        max_epochs=1,
        max_steps=-1,
    )
    good = torch.stack([each["x"] for n, each in enumerate(job.data()) if n != bad])
    torch.testing.assert_close(module.norm.running_mean, good.mean((0, 2)))


def test_a_bad_batch_that_is_left_out_does_not_reach_the_statistics(tmp_path):
    job = Job(tmp_path, "fp32", bad=[5, 11])
    fit(job, module := module_with_statistics(job, leaves_out=True))
    assert module.norm.running_mean.isfinite().all() and module.norm.num_batches_tracked == 20


@pytest.mark.parametrize("options", [{}, {"replay": True}])
def test_a_fault_in_training_step_is_not_taken_for_bad_data(options, tmp_path):
    class Dividing(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(batch["x"] / 0)["loss"]

        def configure_optimizers(self):
            return job.optimizer(self)

    job, module = Job(tmp_path, options={"patience": 8, **options}), Dividing()
    module.model = job.model
    with warnings_logged() as said, pytest.raises(scalekeeper.TrainingFailed) as caught:
        fit(job, module)
    assert (caught.value.origin.kind, caught.value.origin.operation) == ("invalid", "aten.div")
    assert not any("An input already held" in line for line in said)


def test_a_trainer_can_be_pickled_to_spawn_its_ranks(tmp_path):
    job = Job(tmp_path, "fp16", bad=[3])
    job.attach(trainer := lightning_trainer_for(job, logger=False))
    pickle.loads(pickle.dumps(trainer)).fit(module_for(job), DataLoader(job.data()))
    assert_trained_as_in_fp32(job)


def test_a_plugin_with_its_own_step_is_refused():
    class Own(lightning.pytorch.plugins.Precision):
        def optimizer_step(self, optimizer, model, closure):
            return optimizer.step(closure)

    with pytest.raises(ValueError, match="Own has its own optimizer_step"):
        scalekeeper.attach(lightning.Trainer(accelerator="cpu", plugins=Own(), logger=False))


def test_a_fabric_that_has_set_up_its_model_is_refused(tmp_path):
    job = Job(tmp_path)
    (fabric := fabric_for(job)).setup(job.model)
    with pytest.raises(RuntimeError, match=r"before setup\(\)"):
        scalekeeper.attach(fabric)
