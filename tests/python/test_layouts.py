"""Gradients in every arrangement of memory: each value counts once, and no other is touched."""

import itertools

import pytest
import torch
from helpers import NAN
from scalekeeper import GradScaler, use_master_weights

SHAPES = [(), (1,), (0, 3), (5,), (2, 3), (3, 1, 2), (2, 2, 2)]
OFFSET = 3


def layouts(shape):
    """Strides under which no two values share a place: dense in any order, or with gaps."""
    indices = list(itertools.product(*map(range, shape)))
    for strides in itertools.product((1, 2, 3, 4, 6), repeat=len(shape)):
        places = {sum(i * s for i, s in zip(index, strides, strict=True)) for index in indices}
        if len(places) == len(indices):
            yield strides


def amid_nans(values, strides):
    memory = torch.full((40,), NAN, dtype=values.dtype)
    return memory, memory.as_strided(values.shape, strides, OFFSET).copy_(values)


def counting(shape, dtype):
    return torch.arange(1, torch.Size(shape).numel() + 1, dtype=dtype).view(shape)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_is_unscaled_where_it_lies(shape, dtype):
    values = counting(shape, dtype)
    for strides in layouts(shape):
        weight = torch.nn.Parameter(torch.zeros_like(values))
        memory, weight.grad = amid_nans(4 * values, strides)
        scaler = GradScaler("cpu", 4)
        scaler.unscale_(torch.optim.SGD([weight], 1))
        torch.testing.assert_close(memory, amid_nans(values, strides)[0], equal_nan=True)
        assert scaler.last_step.grad_norm == pytest.approx(values.float().norm().item()), strides


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("reversed_weight", [False, True])
def test_each_value_reaches_its_own_master(shape, reversed_weight):
    values = counting(shape, torch.float16)
    order = list(range(len(shape)))[:: -1 if reversed_weight else 1]
    for strides in layouts(shape):
        zeros = torch.empty_permuted(shape, order, dtype=torch.float16).zero_()
        model = torch.nn.ParameterList([zeros])
        optimizer = use_master_weights(torch.optim.SGD(model.parameters(), 1), model)
        _, model[0].grad = amid_nans(4 * values, strides)
        GradScaler("cpu", 4).step(optimizer)
        assert torch.equal(model[0], -values), strides


def test_values_that_share_a_place_are_each_unscaled_once():
    weight = torch.nn.Parameter(torch.zeros(2, 3))
    weight.grad = torch.tensor([4.0, 8, 12]).expand(2, 3)
    GradScaler("cpu", 4).step(torch.optim.SGD([weight], 1))
    assert weight.tolist() == [[-1, -2, -3]] * 2
