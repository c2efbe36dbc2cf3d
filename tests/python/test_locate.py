"""`scalekeeper.locate` on one rank."""

import copy
import inspect
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import INF, NAN
from origin_models import (
    Function,
    Gated,
    Loud,
    attention,
    dispatch_modes,
    inputs,
    linear,
    loss_of,
    masked_row,
    network,
    on_cpu_and,
    plain,
    root_of_zero,
)
from scalekeeper import locate
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

on_devices = on_cpu_and(pytest.mark.gpu)


class BadDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 0


def large(x):
    return x.half() * 0 + 40000


def of(function):
    return lambda: Function(function)


def overflow_beside_a_mask(x):
    """The mask is older than the overflow, and overflows itself as it is narrowed."""
    mask = torch.full((32, 32), torch.finfo().min, device=x.device).triu(1).half()
    return ((x * 300) @ (x * 300).T + mask).softmax(-1) @ x


def overflow_after_a_mask(x):
    scores = large(x)
    scores[:, 0] = -INF
    return (scores * 2).softmax(-1)


def masked_after_an_overflow(x):
    scores = large(x) * 2
    scores[:, 0] = -INF
    return scores.softmax(-1)


def absorbed_before_an_overflow(x):
    return large(x + (large(x) * 2).detach().sigmoid()) + 40000


ORIGINS = {
    "matmul": (Loud, "middle.up", "forward", "overflow", "aten.addmm"),
    "gated product": (Gated, "middle", "forward", "overflow", "aten.mul"),
    "sum": (of(lambda x: large(x) + large(x)), "middle", "forward", "overflow", "aten.add"),
    "in place": (of(lambda x: large(x).add_(large(x))), "middle", "forward", "overflow", "add_"),
    "cast": (of(lambda x: (x.float() * 1e6).half()), "middle", "forward", "overflow", "_to_copy"),
    "beside a mask": (of(overflow_beside_a_mask), "middle", "forward", "overflow", "aten.mm"),
    "after a mask": (of(overflow_after_a_mask), "middle", "forward", "overflow", "aten.mul"),
    "under a mask": (of(masked_after_an_overflow), "middle", "forward", "overflow", "aten.mul"),
    "absorbed first": (of(absorbed_before_an_overflow), "middle", "forward", "overflow", "add"),
    "masked row": (masked_row, "middle", "forward", "invalid", "softmax"),
    "log": (of(lambda x: x.log()), "middle", "forward", "invalid", "aten.log"),
    "past fp32": (of(lambda x: (x.float() + 99).exp()), "middle", "forward", "overflow", "exp"),
    "root of zero": (root_of_zero, "middle", "backward", "invalid", "SqrtBackward"),
    "custom": (of(BadDerivative.apply), "middle", "backward", "invalid", "BadDerivativeBackward"),
    "steep": (of(lambda x: x + (x * 0 * 6e4 * 6e4)), "middle", "backward", "overflow", "MulBack"),
    "absorbed only forward": (
        of(lambda x: x + ((large(x) * 2) * x).clamp(-1, 1)),
        *("middle", "forward", "overflow", "aten.mul"),
    ),
}


def found_in(model, **options):
    return locate(model, lambda: loss_of(model, **options))


@on_devices
@pytest.mark.parametrize("name", ORIGINS)
def test_the_origin_is_named(name, device):
    middle, module, phase, kind, operation = ORIGINS[name]
    origin = found_in(network(middle, device))
    assert (origin.module, origin.phase, origin.kind) == (module, phase, kind)
    assert operation in origin.operation
    assert origin.source.split(":")[0].endswith(("test_locate.py", "origin_models.py"))


@on_devices
@pytest.mark.parametrize("operation", [lambda x: (x * 0).sqrt(), lambda x: x.log()])
def test_the_source_is_the_line_of_the_forward_pass(operation, device):
    origin = found_in(network(of(lambda x: operation(x) + x), device))
    assert origin.source == f"{__file__}:{inspect.getsourcelines(operation)[1]}"


@on_devices
def test_an_overflow_has_its_true_magnitude(device):
    model = network(Loud, device)
    true = model.middle.up(model.middle.pre(model[:2](inputs().to(device)))).abs().max().item()
    assert found_in(model).magnitude == pytest.approx(true, rel=0.01)
    assert found_in(network(ORIGINS["in place"][0], device)).magnitude == 80000
    assert found_in(network(of(lambda x: F.dropout(large(x), 0.5)), device)).magnitude == 80000


def test_an_overflow_in_the_loss_is_outside_the_model():
    model = network(plain).half()
    origin = locate(model, lambda: (model(inputs().half()) + 100).square().sum())
    assert (origin.kind, origin.operation, origin.in_model) == ("overflow", "aten.sum", False)
    assert "outside the model" in str(origin)


@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_bad_inputs_weights_and_buffers_are_not_blamed_on_an_operation(value):
    model = network(lambda: nn.Sequential(plain(), nn.BatchNorm1d(16))).eval()
    assert found_in(model, factor=value).kind == "input"
    x = inputs().index_fill(1, torch.tensor([2]), value)
    assert locate(model, lambda: model(x).sum()).kind == "input"
    assert locate(model, lambda: (model(inputs()) - x).square().sum()).kind == "input"
    model.middle[1].running_mean[3] = value
    origin = found_in(model)
    assert (origin.module, origin.tensor) == ("middle.1", "middle.1.running_mean")
    model.middle[0].weight.data[3, 3] = value
    origin = found_in(model)
    assert (origin.module, origin.kind, origin.tensor) == ("middle.0", "weight", "middle.0.weight")


def test_a_mask_that_is_passed_in_is_no_bad_input():
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)
    mask = nn.Transformer.generate_square_subsequent_mask(32)
    assert locate(model, lambda: model(inputs(), mask).square().sum()) is None
    model.linear2.weight.data.mul_(1e6)
    with torch.autocast("cpu", torch.float16):
        assert locate(model, lambda: model(inputs(), mask).square().sum()).module == "linear2"


def test_a_masked_label_is_blamed_on_the_loss():
    model = network(plain)
    logits = lambda: model(inputs()).expand(32, 2).masked_fill(torch.tensor([True, False]), -INF)  # noqa: E731
    assert locate(model, lambda: F.cross_entropy(logits(), torch.ones(32).long())) is None
    origin = locate(model, lambda: F.cross_entropy(logits(), torch.zeros(32).long()))
    assert (origin.kind, origin.operation) == ("invalid", "aten.nll_loss_forward")


@pytest.mark.parametrize(
    "harmless",
    [
        lambda x: x + (large(x) * 2).sigmoid(),
        lambda x: x + (x.detach() / 0).nan_to_num_(0, 0, 0),
        lambda x: torch.full_like(x, NAN).copy_(x),
        lambda x: x * torch.where(x > 0, x, torch.tensor(-INF)).softmax(0),
    ],
)
def test_what_is_absorbed_is_not_blamed(harmless):
    assert found_in(network(of(harmless))) is None


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_of_any_type(dtype):
    origin = found_in(network(Loud).to(dtype))
    assert (origin and origin.module) == ("middle.up" if dtype is torch.float16 else None)
    assert found_in(network(root_of_zero).to(dtype)).operation == "SqrtBackward0"


class Checkpointed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = nn.Sequential(nn.Dropout(0.1), inner, plain()), reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


@on_devices
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["matmul", "root of zero", "absorbed only forward"])
def test_under_activation_checkpointing(name, reentrant, device):
    middle, module, phase, kind, _ = ORIGINS[name]
    origin = found_in(network(lambda: Checkpointed(middle(), reentrant), device))
    expected = module.replace("middle", "middle.inner.1"), phase, kind
    assert (origin.module, origin.phase, origin.kind) == expected


@pytest.mark.parametrize("name", ["matmul", "root of zero"])
def test_a_compiled_model_is_traced_and_stays_compiled(name):
    runs = []
    model = torch.compile(
        network(ORIGINS[name][0]), backend=lambda graph, _: lambda *a: runs.append(1) or graph(*a)
    )
    loss_of(model)
    assert found_in(model).module == ORIGINS[name][1]
    runs.clear()
    loss_of(model)
    assert runs
    torch.compiler.reset()


def test_a_model_whose_forward_is_never_called():
    class Task(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = linear(1, 8), linear(1, 16, 1)

        def training_step(self, x):
            return self.head(large(self.encoder(x)) * 2).sum()

    model = Task().half()
    origin = locate(model, lambda: model.training_step(inputs().half()))
    assert (origin.module, origin.in_model, origin.operation) == ("", True, "aten.mul")


def test_another_dispatch_mode_does_not_hide_the_operation():
    class WideProducts(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.addmm.default:
                return op(*[each.float() for each in args]).half()
            return op(*args, **(kwargs or {}))

    def loss():
        with WideProducts():
            return loss_of(model)

    model = network(Loud)
    beneath, alone = locate(model, loss), found_in(model)
    assert (beneath.module, beneath.operation) == ("middle.up", "aten.addmm")
    assert beneath.source == alone.source


@on_devices
def test_nothing_changes(device):
    def noisy(x):
        table.weight.data.mul_(2)
        return x * random.random() * np.random.rand() + table.weight

    table = nn.Embedding(32, 16)
    layers = [nn.BatchNorm1d(16), nn.Dropout(0.5), Function(noisy)]
    model = network(lambda: nn.Sequential(*layers), device)
    layers[2].table = table.to(device)
    temperature = torch.ones((), device=device, requires_grad=True)
    pending = loss_of(model)
    model.first.weight.grad = gradient = torch.ones_like(model.first.weight)

    def draws():
        return random.random(), np.random.rand(), torch.rand(1, device=device).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    before, expected = copy.deepcopy(model.state_dict()), (seed(), draws())[1]
    seed()
    assert locate(model, lambda: loss_of(model) * temperature) is None
    assert draws() == expected
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.first.weight.grad is gradient and gradient.eq(1).all()
    assert model.last.weight.grad is None and temperature.grad is None
    pending.backward()
    assert math.isfinite(model.last.weight.grad.sum())


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_leaves_nothing_behind(error):
    def fail(x):
        raise error

    model = network(lambda: nn.Sequential(nn.BatchNorm1d(16), Function(fail)))
    with pytest.raises(error):
        found_in(model)
    assert dispatch_modes() == 0
    assert model.middle[0].num_batches_tracked == 0


def test_bad_arguments_are_refused():
    model = network(lambda: Function(attention))
    with pytest.raises(TypeError, match="function returned float"):
        locate(model, lambda: loss_of(model).item())
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        locate(lambda: loss_of(model), model)
