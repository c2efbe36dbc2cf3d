"""Faults that torch.amp.GradScaler has shown. The one across ranks is in test_ranks.py."""

import pytest
import torch
from helpers import INF, NAN, lone_weight, step_with
from scalekeeper import GradScaler, TrainingFailed


@pytest.mark.parametrize("loss", [NAN, 1.0])
@pytest.mark.parametrize("count", [7, 166])
def test_nan_batches_never_wear_the_scale_down_to_poison(count, loss):
    scaler = GradScaler("cpu")
    weight, optimizer = lone_weight()
    step_with(scaler, optimizer, 0.125)

    def burst():
        for _ in range(count):
            step_with(scaler, optimizer, NAN, loss)

    if count > 7:
        with pytest.raises(TrainingFailed):
            burst()
        assert weight.tolist() == [-0.125] * 4
        return
    burst()
    for _ in range(2):
        step_with(scaler, optimizer, 0.125)
    assert not scaler.last_step.skipped
    assert scaler.get_scale() >= 2**14


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_that_overflows_only_when_unscaled_is_skipped(fused):
    scaler = GradScaler("cpu", 0.5)
    weight, optimizer = lone_weight(fused=fused)
    weight.grad = torch.full((4,), 3e38)
    scaler.step(optimizer)
    assert scaler.last_step.skipped
    assert weight.tolist() == [0] * 4


def test_sparse_entries_that_overflow_only_in_their_sum_are_skipped():
    scaler = GradScaler("cpu", 1)
    weight, optimizer = lone_weight()
    weight.grad = torch.sparse_coo_tensor([[1, 1]], [3e38, 3e38], (4,), check_invariants=True)
    scaler.step(optimizer)
    assert weight.tolist() == [0] * 4


def test_a_skipped_first_step_leaves_fused_sgd_without_state():
    scaler = GradScaler("cpu")
    weight, optimizer = lone_weight(momentum=0.9, fused=True)
    step_with(scaler, optimizer, INF)
    assert not optimizer.state
    step_with(scaler, optimizer, 0.5)
    assert weight.tolist() == [-0.5] * 4


@pytest.mark.parametrize("fused", [False, True])
def test_huge_gradients_are_clipped_and_not_zeroed(fused):
    weight, optimizer = lone_weight(fused=fused)
    step_with(GradScaler("cpu", max_norm=2), optimizer, 1e20)
    assert weight.tolist() == pytest.approx([-1] * 4)


def test_an_interval_below_the_count_so_far_does_not_stop_growth():
    scaler = GradScaler("cpu", growth_interval=100)
    _, optimizer = lone_weight()
    for _ in range(10):
        step_with(scaler, optimizer, 1)
    scaler.set_growth_interval(5)
    step_with(scaler, optimizer, 1)
    assert (scaler.get_scale(), scaler.get_growth_interval()) == (2**17, 5)


@pytest.mark.parametrize(
    ("key", "value"),
    [("init_scale", value) for value in (0, -1, NAN, INF, "big")]
    + [("backoff_factor", 0), ("backoff_factor", -0.5)]
    + [("growth_interval", value) for value in (0, 1.5, INF)],
)
def test_settings_that_make_no_sense_are_refused(key, value):
    with pytest.raises(ValueError, match=f"{key} is .*, but must be"):
        GradScaler("cpu", **{key: value})


def test_a_new_scale_may_be_an_int():
    scaler = GradScaler("cpu")
    scaler.update(1024)
    assert scaler.get_scale() == 1024
