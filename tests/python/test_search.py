"""What `GradScaler(model=...)` finds without being asked, and what it leaves alone."""

import contextlib
import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
from helpers import DEVICE, NAN, needs_device, no_waiting, step_on, warnings_logged, weights
from origin_models import (
    Function,
    Loud,
    dispatch_modes,
    inputs,
    linear,
    loss_of,
    masked_row,
    network,
    on_cpu_and,
    plain,
    root_of_zero,
    skips,
    train,
)
from scalekeeper import GradScaler, TrainingFailed
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

on_devices = on_cpu_and(pytest.mark.gpu)

FAULTS = {
    "overflow": (Loud, "middle.up", "forward", "overflow"),
    "masked row": (masked_row, "middle", "forward", "invalid"),
    "root of zero": (root_of_zero, "middle", "backward", "invalid"),
}


def failure_of(model, scaler, **options):
    with pytest.raises(TrainingFailed) as caught:
        train(model, scaler, 400, **options)
    return caught.value


def traced_steps(model):
    """Grows by whether each forward pass runs under a dispatch mode."""
    traced = []
    model.last.register_forward_hook(lambda *_: traced.append(dispatch_modes() > 0))
    return traced


def hooks_on(model):
    return sum(len(module._forward_pre_hooks) for module in model.modules())


@on_devices
@pytest.mark.parametrize("name", FAULTS)
def test_a_failure_tells_its_origin_everywhere(name, device, tmp_path):
    middle, *expected = FAULTS[name]
    model = network(middle, device)
    scaler = GradScaler(device, model=model, record=tmp_path / "run.jsonl")
    with warnings_logged() as said:
        failure = failure_of(model, scaler)
    origin = failure.origin
    assert [origin.module, origin.phase, origin.kind] == expected
    assert str(origin) in str(failure)
    assert ("rescue=True" in str(failure)) == (name == "overflow")
    assert len([line for line in said if origin.operation in line]) == 2  # When found, and at last.
    assert pickle.loads(pickle.dumps(failure)).origin == origin
    lines = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    (recorded,) = [line["origin"] for line in lines if "origin" in line]
    assert [recorded["module"], recorded["phase"], recorded["kind"]] == expected
    assert failure_of(model, scaler).origin == origin
    assert dispatch_modes() == hooks_on(model) == 0


def test_under_bf16_too():
    model = network(masked_row).bfloat16()
    assert failure_of(model, GradScaler("cpu", guard=True, model=model)).origin.module == "middle"


def test_a_failure_names_its_own_cause_and_not_an_earlier_one():
    model = network(Loud)
    scaler = GradScaler("cpu", model=model)
    failure = failure_of(model, scaler, factor=lambda step: NAN if step < 10 else 1)
    assert failure.origin.module == "middle.up"


def test_a_failure_says_so_if_no_origin_was_found():
    model = network(Loud)
    failure = failure_of(model, GradScaler("cpu", model=model, patience=1, guard=True))
    assert failure.origin is None and "No origin was found" in str(failure)
    failure = failure_of(model, GradScaler("cpu", model=model, patience=1, guard=True, replay=True))
    assert failure.origin.module == "middle.up"
    failure = failure_of(model, GradScaler("cpu"))
    assert failure.origin is None and "No origin was found" not in str(failure)


def test_by_default_one_bad_batch_is_not_run_again():
    model = network(plain)
    traced = traced_steps(model)
    with warnings_logged() as said:
        train(model, GradScaler("cpu", model=model), 60, lambda step: 1e3 if step == 40 else 1)
    assert traced == [False] * 41 + [True] * 4 + [False] * 15
    assert "step 41: No origin was found" in said[-1] and "replay=True" in said[-1]


@on_devices
def test_replay_locates_one_bad_batch_with_its_random_state(device):
    def rarely_loud(x):
        draws.append(torch.rand((), device=device).item())
        return x * (1e6 if len(draws) > 40 and draws[-1] == draws[40] else 1)

    draws = []
    model = network(lambda: Function(rarely_loud), device)
    with warnings_logged() as said:
        train(model, GradScaler(device, model=model, replay=True), 60)
    assert len([line for line in said if 'step 41: The forward pass overflowed in "' in line]) == 1


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 1)

    def pool(this, x, mask):
        return this.head(x * mask / mask.sum())

    forward = pool


def test_replay_repeats_the_models_own_code_whatever_its_names():
    model = Pooling()
    scaler = GradScaler("cpu", guard=True, model=model, replay=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with warnings_logged() as said:
        for kept in (1, 0, 1):
            step_on(scaler, optimizer, model(inputs(), torch.ones(32, 1) * kept).mean())
    line = Pooling.pool.__code__.co_firstlineno + 1
    assert any(f"aten.div at {__file__}:{line}" in each for each in said)


def test_a_fault_that_recurs_now_and_then_is_found():
    model = network(plain)
    with warnings_logged() as said:
        train(model, GradScaler("cpu", model=model), 200, lambda step: NAN if step % 10 == 9 else 1)
    assert len([line for line in said if "An input already held" in line]) == 1


def test_routine_overflows_start_no_search():
    model = network(plain)
    traced = traced_steps(model)
    scaler = GradScaler("cpu", 2.0**32, model=model, replay=True)
    train(model, scaler, 40)
    assert skips(scaler) > 0 and traced == [False] * 40


@pytest.mark.parametrize("options", [{}, {"replay": True}, {"rescue": True}])
@pytest.mark.parametrize("period", [3, 50])
def test_searches_that_find_nothing_new_grow_rare(period, options):
    model = network(plain)
    traced = traced_steps(model)
    scaler = GradScaler("cpu", model=model, **options)
    train(model, scaler, 900, lambda step: NAN if step % period == 2 else 1)
    assert 0 < sum(traced) < 70 and sum(traced[450:]) <= 32


@pytest.mark.parametrize("options", [{}, {"replay": True}, {"rescue": True}])
def test_a_search_changes_no_result(options):
    def run(with_model):
        model = network(lambda: nn.Sequential(nn.Dropout(0.3), nn.LayerNorm(16), plain()))
        scaler = GradScaler("cpu", **({"model": model, **options} if with_model else {}))
        train(model, scaler, 40, lambda step: NAN if step in (10, 30, 31) else 1)
        return weights(model), torch.get_rng_state()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


@pytest.mark.gpu
@needs_device
@pytest.mark.parametrize("options", [{}, {"replay": True}])
def test_the_host_waits_only_during_a_search(options):
    model = network(plain, DEVICE)
    scaler = GradScaler(DEVICE, model=model, **options)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    with warnings_logged() as said:
        train(model, scaler, 30, lambda step: NAN if 10 <= step < 17 else 1, optimizer)
    assert "An input already held" in " ".join(said)
    x = inputs().to(DEVICE)
    with no_waiting():
        for _ in range(8):
            step_on(scaler, optimizer, model(x).square().mean())


def test_a_fault_in_one_of_several_micro_batches():
    model = network(plain)
    scaler, optimizer = GradScaler("cpu", model=model), torch.optim.SGD(model.parameters(), 0.01)
    with pytest.raises(TrainingFailed) as caught:
        for step in range(100):
            optimizer.zero_grad()
            for factor in (1, 1e3, 1):
                scaler.scale(loss_of(model, step, factor)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert caught.value.origin.module == "attention"


def test_a_fault_in_the_loss_is_traced_where_a_replay_shows_nothing():
    model = network(plain)
    scaler = GradScaler("cpu", model=model, rescue=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.raises(TrainingFailed) as caught:
        for _ in range(100):
            step_on(scaler, optimizer, (model(inputs()).half() + 100).square().square().sum())
    assert (caught.value.origin.kind, caught.value.origin.in_model) == ("overflow", False)
    assert not scaler.fp32_modules


def test_other_dispatch_modes_may_begin_and_end_at_any_point():
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **(kwargs or {}))

    model = network(Loud)
    scaler, optimizer = GradScaler("cpu", model=model), torch.optim.SGD(model.parameters(), 0.01)
    with pytest.raises(TrainingFailed) as caught:
        for _ in range(100):
            with Passing():
                loss = loss_of(model)
            step_on(scaler, optimizer, loss)
            assert dispatch_modes() == 0
    assert (caught.value.origin.module, caught.value.origin.operation) == (
        "middle.up",
        "aten.addmm",
    )


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_in_a_traced_step_leaves_later_steps_right(error):
    def fail_once(x):
        if dispatch_modes() and not raised:
            raised.append(True)
            raise error
        return x

    raised = []
    model = network(lambda: nn.Sequential(Function(fail_once), Loud()))
    scaler = GradScaler("cpu", model=model)
    with pytest.raises(error):
        train(model, scaler, 10)
    assert failure_of(model, scaler).origin.module == "middle.1.up"
    assert dispatch_modes() == 0


def test_a_model_that_cannot_be_replayed_does_not_end_the_run():
    def once_per_batch(x):
        assert not any(each.equal(x.nan_to_num()) for each in seen)
        seen.append(x.nan_to_num())
        return x

    seen = []
    model = network(lambda: Function(once_per_batch))
    scaler = GradScaler("cpu", model=model, rescue=True)
    train(model, scaler, 30, lambda step: 1e3 if step == 20 else 1)
    assert not scaler.last_step.skipped and not scaler.fp32_modules


@pytest.mark.parametrize("options", [{}, {"rescue": True}])
def test_nothing_is_left_when_the_scaler_goes_in_the_middle_of_a_traced_step(options):
    model = network(lambda: nn.Sequential(nn.BatchNorm1d(16), masked_row()))
    scaler = GradScaler("cpu", model=model, **options)
    with pytest.raises(ZeroDivisionError):
        for step in range(100):
            loss = loss_of(model, step)
            1 / (not dispatch_modes())
            step_on(scaler, torch.optim.SGD(model.parameters(), 0.1), loss)
    del scaler
    gc.collect()
    assert dispatch_modes() == hooks_on(model) == 0


def test_copies_of_the_model_hold_nothing_of_the_scaler():
    model = network(lambda: nn.BatchNorm1d(16))
    scaler = GradScaler("cpu", model=model, replay=True)
    model.register_forward_pre_hook(print)
    assert b"scalekeeper" not in pickle.dumps(model)
    assert hooks_on(copy.deepcopy(model)) == 1 < hooks_on(model)
    del scaler


@pytest.mark.parametrize("options", [{}, {"replay": True}])
def test_a_healthy_step_keeps_no_activations(options):
    model, activations = network(plain), []
    model.middle.register_forward_hook(
        lambda module, args, out: activations.extend(map(weakref.ref, (*args, out)))
    )
    scaler = GradScaler("cpu", model=model, **options)
    train(model, scaler, 3)
    assert [each() for each in activations] == [None] * 6


@pytest.mark.parametrize("given", ["wrapper", "inner"])
def test_a_compiled_model_is_searched_and_is_compiled_again_afterwards(given):
    runs, inner = [], network(lambda: nn.BatchNorm1d(16))
    model = torch.compile(
        inner, fullgraph=True, backend=lambda graph, _: lambda *a: runs.append(1) or graph(*a)
    )
    scaler = GradScaler("cpu", model=model if given == "wrapper" else inner)
    with warnings_logged() as said:
        train(model, scaler, 20, lambda step: 1e3 if step in (10, 11) else 1)
    assert 'overflowed in "attention"' in " ".join(said)
    assert len(runs) == 19
    train(model, scaler, 40, lambda step: NAN if step == 39 else 1)
    runs.clear()
    with torch.no_grad():  # Training ended while a search was under way.
        loss_of(model.eval()), loss_of(model)
    assert runs
    torch.compiler.reset()


@pytest.mark.parametrize("option", ["replay", "rescue"])
def test_replay_and_rescue_need_the_model(option):
    with pytest.raises(ValueError, match="model="):
        GradScaler("cpu", **{option: True})


class Stepping(nn.Module):
    """Its own code runs outside any call of it, as `training_step` does."""

    def __init__(self, between=lambda x: x, frozen=nn.Identity, after=lambda x: x, body=plain):
        super().__init__()
        torch.manual_seed(0)
        self.frozen = nn.Sequential(nn.Linear(8, 16), frozen())
        self.body, self.between, self.after = body(), between, after

    def loss(self, x):
        with torch.autocast("cpu", torch.float16):
            with torch.no_grad():
                features = self.frozen(x)
            return self.after(self.body(self.between(features))).float().square().mean()


def said_in_training(model, factors, **options):
    scaler = GradScaler("cpu", 1.0, max_scale=1.0, model=model, patience=8, **options)
    optimizer = torch.optim.SGD(model.body.parameters(), 1e-6)
    with warnings_logged() as said, contextlib.suppress(TrainingFailed):
        for factor in factors:
            step_on(scaler, optimizer, model.loss(inputs() * factor))
    return " ".join(said)


@pytest.mark.parametrize("options", [{}, {"replay": True}])
@pytest.mark.parametrize(
    ("parts", "place"),
    [({"between": lambda x: x * 1e6}, "aten.mul"), ({"frozen": Loud}, '"frozen.1.up"')],
)
def test_what_the_models_own_code_made_is_not_taken_for_bad_data(parts, place, options):
    said = said_in_training(Stepping(**parts), [1] * 20, **options)
    assert "overflowed" in said and place in said
    assert "An input already held" not in said
    assert "rescue=True" not in said  # It repeats neither that code nor a call without gradients.


def test_bad_data_is_still_told_there():
    assert "An input already held" in said_in_training(Stepping(), [NAN] * 20)


def test_a_rescue_is_announced_only_if_training_does_go_on():
    def body():
        return nn.Sequential(linear(100), linear(4000))

    said = said_in_training(
        Stepping(body=body, after=nn.functional.normalize), [1] * 20, rescue=True
    )
    assert said.count("Training goes on") == 1 and "training failed" not in said
    said = said_in_training(Stepping(body=body, after=torch.Tensor.half), [1] * 20, rescue=True)
    assert "Training goes on" not in said and "aten._to_copy" in said
