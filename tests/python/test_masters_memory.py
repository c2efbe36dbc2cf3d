"""Master weights behave as fp32 parameters do, whoever else refers to their memory."""

import pytest
import torch
from helpers import step_on, warnings_logged
from scalekeeper import GradScaler, use_master_weights


def assert_trains_as_in_fp32(make_optimizer, changes):
    """`changes` has a function of the model for some of the steps. Step -1 is before the line."""
    results = []
    for dtype in (torch.float32, torch.float16):
        model = torch.nn.ParameterList(torch.zeros(4, 4, dtype=dtype) for _ in range(2))
        changes.get(-1, id)(model)
        optimizer = use_master_weights(make_optimizer(model.parameters()), model)
        scaler = GradScaler("cpu", 4)
        for step in range(5):
            optimizer.zero_grad()
            changes.get(step, id)(model)
            slopes = [torch.arange(p.numel()).view(p.shape) / 2**step for p in model]
            step_on(
                scaler, optimizer, (model[0] * slopes[0]).sum() + (model[1] * slopes[1]).sum() * 3
            )
        results.append([p.tolist() for p in model])
    assert results[0] == results[1]
    assert any(map(any, results[0][0]))


def sgd(parameters):
    return torch.optim.SGD(parameters, 1)


def viewing(first, second):
    def change(model):
        model[0].data, model[1].data = first(model[0].data), second(model[0].data)

    return change


def whole(values):
    return values


def untie(model):
    model[1].data = model[1].data.clone()


VIEWS = {
    "the same": viewing(whole, whole),
    "transposed": viewing(whole, torch.t),
    "its start": viewing(lambda values: values[:1], whole),
    "its middle": viewing(whole, lambda values: values[1:3]),
    "a column": viewing(whole, lambda values: values[:, 1:2]),
    "side by side": viewing(lambda values: values[:, :2], lambda values: values[:, 2:]),
    "larger and apart": viewing(lambda values: values.repeat(2, 1), torch.clone),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("when", [-1, 0, 2])
@pytest.mark.parametrize("unties", [False, True])
def test_parameters_that_share_memory_or_change_size(view, when, unties):
    assert_trains_as_in_fp32(sgd, {when: VIEWS[view], 3: untie if unties else id})


@pytest.mark.parametrize("keep", [whole, torch.detach, lambda gradient: gradient[:]])
def test_an_optimizer_may_keep_a_gradient(keep):
    class Optimistic(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                p -= 2 * p.grad - self.state[p].get("last", p.grad)
                self.state[p]["last"] = keep(p.grad)

    assert_trains_as_in_fp32(lambda parameters: Optimistic(parameters, {}), {})


def test_otherwise_the_gradients_memory_is_used_again():
    model, scaler, seen = torch.nn.Linear(3, 3).half(), GradScaler("cpu", 4), set()
    optimizer = use_master_weights(sgd(model.parameters()), model)
    master = optimizer.param_groups[0]["params"][0]
    optimizer.register_step_pre_hook(
        lambda *_: seen.add(vars(master.grad).setdefault("n", object()))
    )
    for _ in range(4):
        step_on(scaler, optimizer, model.weight.float().sum())
    assert len(seen) == 1


@pytest.mark.parametrize("step", [1, 2, 4])
def test_a_replaced_parameter_is_no_sign_of_a_missing_zero_grad(step):
    model, scaler = torch.nn.ParameterList([torch.zeros(1).half()]), GradScaler("cpu", 4)
    optimizer = use_master_weights(sgd(model.parameters()), model)
    with warnings_logged() as said:
        for n in range(6):
            if n == step:
                model.load_state_dict({"0": torch.zeros(1).half()}, assign=True)
            step_on(scaler, optimizer, model[0].float().sum())
    assert (model[0].item(), said) == (step - 6, [])
