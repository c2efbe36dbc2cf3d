import copy

import pytest
import torch
from helpers import INF, loss_of, mlp, step_on, train, weights
from scalekeeper import GradScaler, use_master_weights


def one_half_weight(lr):
    model = torch.nn.Linear(1, 1, bias=False).half()
    torch.nn.init.ones_(model.weight)
    return model, use_master_weights(torch.optim.SGD(model.parameters(), lr), model)


def test_without_masters_the_error_names_the_parameter_and_the_line():
    model = mlp().half()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(
        ValueError, match=r"'0\.weight' has fp16.*use_master_weights\(optimizer, model\)"
    ):
        train(GradScaler("cpu", model=model), model, optimizer, [0])


def test_a_fused_optimizer_takes_fp16_parameters_as_it_does_in_pytorch():
    model = mlp().half()
    train(
        GradScaler("cpu"), model, torch.optim.SGD(model.parameters(), 0.05, fused=True), range(80)
    )
    assert loss_of(model, 0) < loss_of(mlp(), 0) / 2


def test_updates_too_small_for_fp16_add_up():
    (model, optimizer), scaler = one_half_weight(lr=1), GradScaler("cpu")
    for _ in range(100):
        step_on(scaler, optimizer, model.weight.float().sum() * 1e-5)
    assert model.weight.item() == pytest.approx(0.999, abs=3e-4)


def test_micro_batches_are_summed_in_fp32():
    (model, optimizer), scaler = (
        one_half_weight(lr=1 / 128),
        GradScaler("cpu", 2**15, max_scale=2**15),
    )
    for _ in range(2):
        for _ in range(32):
            scaler.scale(model.weight.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    assert model.weight.item() == 0.5


def test_a_skip_names_the_parameter_and_changes_nothing(caplog):
    (model, optimizer), scaler = one_half_weight(lr=1), GradScaler("cpu")
    step_on(scaler, optimizer, model.weight.float().sum() * INF)
    assert model.weight.item() == 1
    assert '"weight"' in caplog.text


def test_weights_loaded_later_are_not_overwritten():
    model, optimizer = one_half_weight(lr=1)
    model.load_state_dict({"weight": torch.tensor([[5.0]])})
    step_on(GradScaler("cpu", 1), optimizer, model.weight.float().sum())
    assert model.weight.item() == 4


def test_the_masters_are_in_the_optimizers_checkpoint():
    def start():
        model = mlp().half()
        optimizer = use_master_weights(torch.optim.Adam(model.parameters(), 1e-3), model)
        return GradScaler("cpu"), model, optimizer

    first, second = start(), start()
    train(*first, range(20))
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    for run in (first, second):
        train(*run, range(20, 40))
    assert torch.equal(weights(first[1]), weights(second[1]))


def test_writes_through_data_are_not_overwritten():
    (model, optimizer), scaler = one_half_weight(lr=1), GradScaler("cpu", 1)
    for _ in range(3):
        step_on(scaler, optimizer, -model.weight.float().sum())
        model.weight.data.clamp_(max=0.5)
    step_on(scaler, optimizer, model.weight.float().sum())
    assert model.weight.item() == -0.5


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("enabled", [False, True])
def test_gradients_are_discarded_and_clipped_through_the_model(set_to_none, enabled):
    (model, optimizer), scaler = one_half_weight(lr=1), GradScaler("cpu", 1, enabled=enabled)
    for owner in (model, optimizer):
        scaler.scale(-100 * model.weight.float().sum()).backward()
        owner.zero_grad(set_to_none)
        scaler.scale(4 * model.weight.float().sum()).backward()
        scaler.unscale_(optimizer)
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25) == 4
        scaler.step(optimizer)
        scaler.update()
    assert model.weight.item() == 0.5


def test_parameters_that_are_unfrozen_or_added_later_get_masters():
    model = torch.nn.ParameterList(torch.ones(1).half() for _ in range(3))
    model[1].requires_grad_(False)
    optimizer = use_master_weights(torch.optim.SGD(model[:2], 1), model)
    scaler = GradScaler("cpu")
    step_on(scaler, optimizer, model[0].float().sum() * 0)
    model[1].requires_grad_(True)
    optimizer.add_param_group({"params": model[2]})
    for _ in range(100):
        step_on(scaler, optimizer, sum(model).float().sum() * 1e-5)
    assert weights(model).tolist() == pytest.approx([0.999] * 3, abs=3e-4)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("max_norm", [None, 2])
@pytest.mark.parametrize("scale", [1, 64])
def test_every_route_to_the_masters_gives_the_weights_of_fp32(fused, max_norm, scale):
    results = []
    for dtype in (torch.float32, torch.float16):
        ones = torch.ones(2, 3, dtype=dtype)
        model = torch.nn.ParameterList([ones.clone(), ones.t().clone()])
        optimizer = use_master_weights(torch.optim.SGD(model.parameters(), 0.1, fused=fused), model)
        scaler = GradScaler("cpu", scale, growth_interval=100, max_norm=max_norm)
        # Clipping comes and goes, and so does accumulation.
        for factors in ([0.25], [4], [4], [0.25], [0.25, 0.125], [0.25]):
            optimizer.zero_grad()
            for factor in factors:
                scaler.scale(sum(p.float().sum() for p in model) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append(weights(model).half())
    assert torch.equal(*results)


def test_sparse_gradients_are_summed_in_fp32_too():
    table = torch.nn.Embedding(3, 1, sparse=True, _weight=torch.zeros(3, 1)).half()
    optimizer = use_master_weights(torch.optim.SGD(table.parameters(), 1), table)
    scaler = GradScaler("cpu", 2**15)
    for _ in range(5):
        scaler.scale(table(torch.tensor([1])).float().sum()).backward()
    scaler.step(optimizer)
    assert table.weight.flatten().tolist() == [0, -5, 0]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_a_closure_sees_the_weights_and_its_gradients_reach_the_masters(kind):
    model, _ = one_half_weight(lr=1)
    optimizer = use_master_weights(kind(model.parameters(), lr=0.5), model)

    def closure():
        optimizer.zero_grad()
        (loss := (model.weight.float() - 3).square().sum()).backward()
        return loss

    optimizer.step(closure)
    assert model.weight.item() == pytest.approx(3, abs=0.01)


def test_gradients_take_the_layout_of_their_masters():
    model = torch.nn.Conv2d(2, 1, 2, bias=False).half().requires_grad_()
    torch.nn.init.zeros_(model.weight)
    optimizer = use_master_weights(torch.optim.SGD(model.parameters(), 1, fused=True), model)
    model.to(memory_format=torch.channels_last)
    scaler, slope = GradScaler("cpu", 2), torch.arange(8.0).view(1, 2, 2, 2)
    scaler.scale((model.weight * slope).sum()).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert torch.equal(model.weight.float(), -slope)


def test_what_would_cut_the_masters_off_from_the_model_is_refused():
    model, optimizer = one_half_weight(lr=1)
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy((model, optimizer))
    outer = torch.optim.SGD(model.parameters(), 1)
    outer.inner = torch.optim.SGD(model.parameters(), 1)
    with pytest.raises(ValueError, match="steps through another optimizer"):
        use_master_weights(outer, model)


@pytest.mark.parametrize("way", ["assign", "parameter", "module", "table"])
def test_parameters_that_are_replaced_later_are_trained_with_their_state(way):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False).half())
    optimizer = use_master_weights(torch.optim.SGD(model.parameters(), 1, momentum=0.5), model)
    scaler, five = GradScaler("cpu", 4), torch.nn.Parameter(torch.full((1, 1), 5.0).half())
    step_on(scaler, optimizer, model[0].weight.float().sum())
    if way == "assign":
        model.load_state_dict({"0.weight": five.data}, assign=True)
    elif way == "table":
        model[0]._parameters["weight"] = five
    else:
        model[0] = copy.deepcopy(model[0]) if way == "module" else model[0]
        model[0].weight = five
    model.zero_grad()
    scaler.scale(model[0].weight.float().sum()).backward()
    scaler.step(optimizer)
    assert model[0].weight.item() == 3.5


@pytest.mark.parametrize("steps_each_time", [False, True])
def test_writes_to_the_first_gradient_buffer_count_after_unscale(steps_each_time):
    """That is what the replays of a CUDA graph are."""
    (model, optimizer), scaler = one_half_weight(lr=1), GradScaler("cpu", 4, growth_interval=1)
    buffer = model.weight.grad = torch.zeros_like(model.weight)
    for n, value in enumerate((1, 2, 4)):
        scaler.scale(torch.ones(()))
        buffer.data.fill_(value * scaler.get_scale())
        scaler.unscale_(optimizer)
        assert model.weight.grad.item() == value
        if steps_each_time or n == 2:
            scaler.step(optimizer)
        scaler.update()
    assert model.weight.item() == (-6 if steps_each_time else -3)
