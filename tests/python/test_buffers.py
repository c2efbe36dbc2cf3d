"""A bad step leaves the running statistics as they were."""

import copy

import pytest
import torch
from helpers import DEVICE, NAN, needs_device, no_waiting, step_on, warnings_logged
from origin_models import inputs, loss_of, network, on_cpu_and, skips, train
from scalekeeper import GradScaler, TrainingFailed, use_master_weights
from torch import nn

on_devices = on_cpu_and(pytest.mark.gpu)


class Average(nn.Module):
    """Keeps statistics of its own, in place or in a new tensor each time."""

    def __init__(self, rows=1, in_place=True):
        super().__init__()
        self.register_buffer("mean", torch.zeros(rows, 16))
        self.register_buffer("mask", torch.full((4,), -torch.inf))
        self.in_place = in_place

    def forward(self, x):
        update = self.mean.lerp_ if self.in_place else self.mean.lerp
        self.mean = update(x.detach().float().mean(0), 0.1)
        return x


def batch_norm():
    return nn.BatchNorm1d(16)


def statistics(model):
    return {name: buffer.clone() for name, buffer in model.named_buffers()}


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


def started(middle, device="cpu", wrap=lambda model: model):
    model = network(middle, device)
    scaler = GradScaler(device, model=model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=device == DEVICE)
    model = wrap(model)
    train(model, scaler, 10, optimizer=optimizer)
    return model, scaler, optimizer


@on_devices
@pytest.mark.parametrize(
    "middle", [batch_norm, Average, lambda: Average(in_place=False), lambda: Average(rows=5000)]
)
def test_a_bad_batch_leaves_them_and_a_good_one_moves_them(middle, device):
    model, scaler, optimizer = started(middle, device)
    before = statistics(model)
    step_on(scaler, optimizer, loss_of(model, factor=1e6))
    assert_same(statistics(model), before)
    step_on(scaler, optimizer, loss_of(model))
    assert not next(model.buffers()).equal(next(iter(before.values())))


@on_devices
def test_a_bad_loss_alone_or_bad_statistics_alone_are_enough(device):
    model, scaler, optimizer = started(lambda: nn.Sequential(batch_norm(), batch_norm()), device)
    before = statistics(model)
    step_on(scaler, optimizer, loss_of(model) * NAN)
    assert_same(statistics(model), before)
    loss = loss_of(model)
    model.middle[1].running_var.data[0] = torch.inf
    step_on(scaler, optimizer, loss)
    assert_same(statistics(model), before)


@on_devices
def test_a_routine_overflow_leaves_them_as_pytorch_does(device):
    model, scaler, optimizer = started(batch_norm, device)
    reference, skipped = copy.deepcopy(model), skips(scaler)
    loss_of(reference)
    step_on(scaler, optimizer, loss_of(model) * 1e12)
    assert skips(scaler) == skipped + 1
    assert_same(statistics(model), statistics(reference))


@pytest.mark.parametrize("bad", [0, 2])
def test_a_large_buffer_is_guarded_from_the_start_though_written_through_data(bad):
    class Codebook(Average):
        def forward(self, x):
            self.mean.data.lerp_(x.detach().float().mean(0), 0.1)
            return x

    model = network(lambda: Codebook(rows=5000))
    train(model, GradScaler("cpu", model=model), 4, lambda step: NAN if step == bad else 1)
    assert model.middle.mean.isfinite().all() and model.middle.mean.any()


def test_a_large_constant_is_not_copied_after_the_first_step():
    model, scaler, _ = started(lambda: Average(rows=5000))
    model.last.register_buffer("table", torch.ones(1 << 17))
    train(model, scaler, 2)
    (group,) = scaler._engine.model_watch._buffers._groups
    assert group.saved.numel() == model.middle.mean.numel() + model.middle.mask.numel()


def test_the_step_starts_at_its_first_micro_batch():
    model, scaler, optimizer = started(batch_norm)
    before = statistics(model)
    for factor in (1, NAN, 1):
        scaler.scale(loss_of(model, factor=factor)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert_same(statistics(model), before)


def test_what_the_user_changes_between_steps_stays():
    model, scaler, optimizer = started(batch_norm)
    loss_of(model.eval())
    model.train().load_state_dict(network(batch_norm).state_dict())
    before = statistics(model)
    step_on(scaler, optimizer, loss_of(model, factor=NAN))
    assert_same(statistics(model), before)


@pytest.mark.parametrize("views", [1, 2])
@pytest.mark.parametrize("middle", [batch_norm, Average])
def test_a_change_after_a_pass_that_led_to_no_step_stays(middle, views):
    model = network(middle)
    scaler, optimizer = GradScaler("cpu", model=model), torch.optim.SGD(model.parameters(), 0.01)

    def step(factor):
        step_on(scaler, optimizer, sum(loss_of(model, factor=factor) for _ in range(views)))

    step(1)
    loss_of(model)
    next(model.buffers()).fill_(3)
    before = statistics(model)
    step(NAN)
    assert_same(statistics(model), before)


def test_a_step_of_several_passes_is_taken_back_whole():
    model = network(batch_norm)
    scaler, optimizer = GradScaler("cpu", model=model), torch.optim.SGD(model.parameters(), 0.01)
    step_on(scaler, optimizer, loss_of(model) + loss_of(model))
    before = statistics(model)
    step_on(scaler, optimizer, loss_of(model) + loss_of(model, factor=NAN))
    assert_same(statistics(model), before)


@pytest.mark.parametrize("nested", [False, True])
def test_a_layer_that_is_used_twice_begins_no_new_pass(nested):
    relu = nn.ReLU()
    model = nn.Sequential(relu, nn.BatchNorm1d(8), relu, nn.Linear(8, 1))
    model = nn.Sequential(model) if nested else model
    scaler, optimizer = GradScaler("cpu", model=model), torch.optim.SGD(model.parameters(), 0.01)
    before = statistics(model)
    for _ in range(3):  # The later ones are traced.
        step_on(scaler, optimizer, loss_of(model) * NAN)
    assert_same(statistics(model), before)


@pytest.mark.parametrize("with_gradients", [True, False])
@pytest.mark.parametrize("then", ["evaluation", "training"])
def test_a_bad_pass_that_leads_to_no_step_is_taken_back(then, with_gradients):
    model, scaler, optimizer = started(batch_norm)
    reference = copy.deepcopy(model)
    with torch.set_grad_enabled(with_gradients):
        loss_of(model, factor=NAN)
    for each in (model, reference):
        each.train(then == "training")
    loss, _ = loss_of(model), loss_of(reference)
    with warnings_logged() as said:
        if then == "training":
            step_on(scaler, optimizer, loss)
    assert_same(statistics(model), statistics(reference))
    assert not any("running statistic" in line for line in said)


def test_nor_does_it_reach_a_checkpoint():
    model, _scaler, _ = started(batch_norm)
    before = copy.deepcopy(model.state_dict())
    loss_of(model, factor=NAN)
    assert_same(model.state_dict(), before)


class Monitor(nn.Module):
    """Keeps a figure that is NaN in sound steps, as the mean of a class that a batch lacks is."""

    def __init__(self):
        super().__init__()
        self.register_buffer("means", torch.zeros(2))

    def forward(self, x):
        self.means.copy_(torch.stack([x.detach()[:0].mean(), x.detach().mean()]))
        return x


@on_devices
def test_a_buffer_that_is_often_nan_does_not_stop_the_others(device):
    model, scaler, optimizer = started(lambda: nn.Sequential(batch_norm(), Monitor()), device)
    train(model, scaler, 50, optimizer=optimizer)
    assert model.middle[0].num_batches_tracked == 60 - 4
    assert model.middle[1].means[0] == 0 != model.middle[1].means[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bad", [0, 3])
def test_quantization_observers_that_start_at_inf_or_empty(bad):
    quantization = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 16), batch_norm())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)
    scaler = GradScaler("cpu", guard=True, model=model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(6):
        step_on(scaler, optimizer, model(inputs() * (NAN if step == bad else 1)).square().mean())
    assert (skips(scaler), model[2].num_batches_tracked) == (1, 5)
    assert not any(buffer.isnan().any() for buffer in model.buffers())


@pytest.mark.parametrize("first_pass_has_gradients", [True, False])
def test_what_update_bn_leaves_stays(first_pass_has_gradients):
    model, scaler, optimizer = started(batch_norm)
    torch.optim.swa_utils.update_bn([inputs(step) + 5 for step in range(5)], model)
    before = statistics(model)
    with torch.set_grad_enabled(first_pass_has_gradients):
        loss_of(model, factor=NAN)
    step_on(scaler, optimizer, loss_of(model, factor=NAN))
    assert_same(statistics(model), before)
    assert model.middle.num_batches_tracked == 5


@pytest.mark.parametrize(
    ("first", "steps"), [(batch_norm, 0), (Average, 0), (batch_norm, 2), (nn.Identity, 0)]
)
def test_a_module_that_is_put_in_later(first, steps):
    model, scaler, optimizer = started(lambda: nn.Sequential(first()))
    model.middle[0] = batch_norm()
    train(model, scaler, steps, optimizer=optimizer)
    model.middle[0].running_mean.fill_(3)
    before = statistics(model)
    step_on(scaler, optimizer, loss_of(model, factor=NAN))
    assert_same(statistics(model), before)


def test_a_model_without_statistics_has_no_hooks_until_it_gets_some():
    model, scaler, optimizer = started(lambda: nn.Sequential(nn.Identity()))
    nn.CrossEntropyLoss(torch.ones(2))
    assert not model._forward_pre_hooks
    model.middle.insert(0, batch_norm())
    before = statistics(model)
    step_on(scaler, optimizer, loss_of(model, factor=NAN))
    assert_same(statistics(model), before)


@pytest.mark.parametrize("middle", [batch_norm, nn.Identity])
@pytest.mark.parametrize("declared", [True, False])
def test_a_buffer_that_is_set_later(declared, middle):
    model, scaler, optimizer = started(middle)
    if declared:
        model.last.register_buffer("level", None)
        train(model, scaler, 1, optimizer=optimizer)
    model.last.register_buffer("level", torch.ones(1))
    loss = loss_of(model)
    model.last.level.fill_(NAN)
    step_on(scaler, optimizer, loss)
    assert model.last.level == 1


@on_devices
@pytest.mark.parametrize(("dtype", "warnings"), [(torch.float16, 1), (torch.float32, 0)])
def test_statistics_follow_the_training_through_an_overflow(dtype, warnings, device):
    model = nn.Sequential(nn.BatchNorm1d(8, dtype=dtype), nn.Linear(8, 1).half()).to(device)
    scaler, optimizer = GradScaler(device, model=model), torch.optim.SGD(model[0].parameters(), 0)
    use_master_weights(optimizer, model)
    exact = nn.BatchNorm1d(8).to(device)

    def train_at(factors):
        for factor in factors:
            x = (inputs() * torch.tensor([factor] + [1] * 7)).to(device).half()
            step_on(scaler, optimizer, model(x).float().mean())
            scaler.synchronize()
            if factor is not NAN:
                exact(x.float())
        expected = exact.running_var.clamp(max=torch.finfo(dtype).max)
        torch.testing.assert_close(model[0].running_var.float(), expected, rtol=0.01, atol=0)

    with warnings_logged() as said:
        train_at([1, NAN, 1, 2000, 2000, NAN, *[2000] * 60])
        train_at([1] * 200)
    told = [line for line in said if "running statistic" in line]
    assert len(told) == warnings
    assert all('"0.running_var" did not stay finite in torch.float16' in line for line in told)
    assert model[0].num_batches_tracked == 264 - 4 * warnings


def test_a_model_that_is_converted_after_the_scaler_was_made():
    model = network(batch_norm)
    scaler = GradScaler("cpu", model=model)
    before = statistics(model.double())
    train(model, scaler, 1, lambda step: NAN)
    assert_same(statistics(model), before)


@pytest.mark.parametrize("middle", [batch_norm, lambda: Average(in_place=False)])
@pytest.mark.parametrize("case", ["unchanged", "edited", "loaded, and compiled in place"])
def test_a_compiled_model(middle, case):
    def compiled(model):
        if "in place" not in case:
            return torch.compile(model, backend="aot_eager", fullgraph=True)
        model.middle.compile(backend="aot_eager", fullgraph=True)
        model.compile(backend="aot_eager", fullgraph=True)
        return model

    model, scaler, optimizer = started(middle, wrap=compiled)
    if case == "edited":
        next(model.buffers()).fill_(3)
    elif case != "unchanged":
        model.load_state_dict(network(middle).state_dict())
    before = statistics(model)
    step_on(scaler, optimizer, loss_of(model, factor=NAN))
    assert_same(statistics(model), before)
    torch.compiler.reset()


def test_a_load_within_a_bad_step_does_not_keep_its_statistics():
    model, scaler, optimizer = started(batch_norm)
    before = statistics(model)
    scaler.scale(loss_of(model, factor=NAN)).backward()
    model.load_state_dict(model.state_dict())
    scaler.step(optimizer)
    scaler.update()
    assert_same(statistics(model), before)


def test_the_step_that_fails_leaves_them_too():
    model, scaler, optimizer = started(batch_norm)
    before = statistics(model)
    with pytest.raises(TrainingFailed):
        train(model, scaler, 200, lambda step: NAN, optimizer)
    assert_same(statistics(model), before)


def test_a_graph_that_outlives_the_step_is_not_spoiled():
    model, scaler, optimizer = started(batch_norm)
    optimizer.zero_grad()
    loss = loss_of(model, factor=NAN)
    scaler.scale(loss).backward(retain_graph=True)
    scaler.step(optimizer)
    scaler.update()
    assert torch.autograd.grad(loss, model.middle.weight)[0].isnan().all()


@pytest.mark.gpu
@needs_device
def test_the_host_does_not_wait():
    model, scaler, optimizer = started(batch_norm, DEVICE)
    x, before = torch.full((32, 8), NAN, device=DEVICE), statistics(model)
    with no_waiting():
        with torch.autocast(DEVICE, torch.float16):
            loss = model(x).float().mean()
        step_on(scaler, optimizer, loss)
    assert_same(statistics(model), before)
