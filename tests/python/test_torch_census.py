"""On devices that the kernels do not serve, PyTorch's operations must find what they would."""

import math
from unittest import mock

import pytest
import torch
from helpers import DEVICE, INF, NAN, loss_of, mlp, needs_device, step_on, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from scalekeeper import GradScaler, _devices, _gradients, _native

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def without_kernels():
    return mock.patch.object(_gradients, "has_kernels", lambda _: False)


@st.composite
def tensors(draw):
    """Any bits at all, or a few awkward values among ordinary ones."""
    dtype, size = draw(st.sampled_from(DTYPES)), draw(st.sampled_from([0, 1, 2, 7, 64, 1025]))
    info, random = torch.finfo(dtype), torch.Generator().manual_seed(draw(st.integers(0, 99)))
    if draw(st.booleans()):
        shape = (size * info.bits // 8,)
        noise = torch.randint(256, shape, generator=random, dtype=torch.uint8)
        return noise.view(dtype) if size else torch.empty(0, dtype=dtype)
    level = draw(st.sampled_from([0, info.tiny / 4, 2.0**-41, 1, 2.0**41, info.max / 8]))
    values = (torch.randn(size, generator=random, dtype=torch.float64) * level).to(dtype)
    awkward = st.sampled_from(
        [INF, -INF, NAN, -NAN, info.max, -info.max, info.tiny * info.eps, -0.0]
    )
    for place, value in draw(st.lists(st.tuples(st.integers(0, 1024), awkward), max_size=2)):
        values[place % max(size, 1) :][:1] = value
    return values


def passed_through(kind, originals, multiplier, device):
    parameters = [torch.empty_like(each, device=device) for each in originals]
    for parameter, original in zip(parameters, originals, strict=True):
        parameter.grad = original.to(device, copy=True)
    gradients = _gradients.Gradients()
    gradients.collect(parameters)
    found = gradients.native.run(kind, multiplier)
    exact = found.positive_inf, found.negative_inf, found.nan, found.overflowing, found.max_abs
    return (*exact, found.first), math.sqrt(found.sum_squares), [p.grad.cpu() for p in parameters]


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param(DEVICE, marks=[pytest.mark.gpu, needs_device])]
)
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    originals=st.lists(tensors(), min_size=1, max_size=4),
    multiplier=st.sampled_from([1, 2.0**-16, 2.0**-32, 2, 2.0**16]),
    kind=st.sampled_from([_native.Pass.census, _native.Pass.unscale]),
)
def test_it_finds_and_writes_what_the_kernels_do(device, originals, multiplier, kind):
    counts, norm, written = passed_through(kind, originals, multiplier, "cpu")
    with without_kernels():
        got_counts, got_norm, got_written = passed_through(kind, originals, multiplier, device)
    assert got_counts == counts
    assert got_norm == pytest.approx(norm, rel=1e-5, abs=0)
    torch.testing.assert_close(got_written, written, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(originals=st.lists(tensors(), min_size=1, max_size=4))
def test_fp64_is_measured_as_fp32_is(originals):
    (counts, norm, _), (got_counts, got_norm, _) = (
        passed_through(_native.Pass.census, [each.to(dtype) for each in originals], 2.0**16, "cpu")
        for dtype in (torch.float32, torch.float64)
    )
    assert (got_counts, got_norm) == (counts, pytest.approx(norm, rel=1e-5, abs=0))


@pytest.mark.parametrize("fused", [False, True])
def test_training_makes_the_same_decisions(fused):
    def run():
        model, scaler = mlp(), GradScaler("cpu", 2.0**24, max_norm=0.5)
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
        for step in range(40):
            step_on(scaler, optimizer, loss_of(model, step) * (NAN if step == 20 else 1))
        return scaler.get_scale(), scaler.metrics()["scalekeeper/skips"], weights(model)

    expected = run()
    with without_kernels():
        torch.testing.assert_close(run(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("device", "reason"), [("xpu:0", "NVIDIA"), ("cuda:99", "CUDA")])
def test_a_device_without_kernels_is_told_once_with_the_reason(device, reason, caplog):
    _devices.has_kernels.cache_clear()
    assert not any(_devices.has_kernels(torch.device(device)) for _ in range(2))
    [said] = caplog.messages
    assert device in said
    assert reason in said
