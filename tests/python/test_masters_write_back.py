"""The copy from the masters to the weights, and the checksums that spare the next refresh."""

import pytest
import torch
from helpers import step_on
from scalekeeper import GradScaler, use_master_weights

EDITS = {
    "one value": lambda data: data[77, 201:202].add_(1),
    "two rows swapped": lambda data: data.copy_(data[[1, 0, *range(2, len(data))]]),
    "signs": lambda data: data.neg_(),
    "the last value": lambda data: data[-1, -1:].zero_(),
}


def set_up(lr):
    torch.manual_seed(0)
    model = torch.nn.ParameterList([torch.randn(301, 1001).half()])
    optimizer = use_master_weights(torch.optim.SGD(model.parameters(), lr), model)
    return model[0], optimizer, GradScaler("cpu", 4)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_leaves_no_trace_reaches_the_masters_and_the_rest_keep_their_bits(edit):
    weight, optimizer, scaler = set_up(lr=2**-16)
    step_on(scaler, optimizer, weight.float().sum())
    master = optimizer.param_groups[0]["params"][0]
    EDITS[edit](weight.data)
    expected = torch.where(master.half() == weight, master, weight).detach() - 2**-16
    step_on(scaler, optimizer, weight.float().sum())
    assert torch.equal(master, expected)
    assert torch.equal(weight, expected.half())


def test_autograd_hears_that_the_weights_were_written():
    weight, optimizer, scaler = set_up(lr=1)
    stale = weight.square().float().sum()
    step_on(scaler, optimizer, weight.float().sum())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
