"""Hypothesis drives the real GradScaler in any order of calls, against an oracle.

The oracle knows each true gradient, as `.grad` would hold it in fp32 with no scaler. Every step is
by exactly that, or is skipped because it is not finite, or is a call out of order and raises.
It uses only the public interface. `./dev fuzz` runs it for longer, through SCALEKEEPER_EXAMPLES.
"""

import contextlib
import math
import os

import pytest
import torch
from helpers import DEVICE, INF, NAN, interrupted_at, needs_device
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from scalekeeper import GradScaler, use_master_weights

EXAMPLES = int(os.environ.get("SCALEKEEPER_EXAMPLES", "0"))
OPTIMIZERS = 3
MAX_NORM = 2
LARGE = 64  # In fp16 it overflows at some of the scales, and the others at none.
UNKNOWN = "unknown"  # What an interrupt has left. It is not judged until it has been cleared.
# The scaler looks for parameters that no optimizer has shown it for this many updates.
SEARCHED_UPDATES = 16

which = st.integers(0, OPTIMIZERS - 1)
gradients = st.sampled_from([2.0**-6, 0.125, 1.0, 0.125, 1.0, LARGE, NAN, INF])
reached = st.dictionaries(st.integers(0, OPTIMIZERS), gradients, min_size=1)


class Planted(Exception):
    pass


class AnyOrder(RuleBasedStateMachine):
    """Optimizer n trains weight n. With `extra` "shared", the first two train the last one too."""

    device = "cpu"

    @initialize(
        fused=st.lists(st.booleans(), min_size=OPTIMIZERS, max_size=OPTIMIZERS),
        masters=st.booleans(),
        extra=st.sampled_from(["own", "shared", "clipped"]),
        classic=st.booleans(),
    )
    def start(self, fused, masters, extra, classic):
        masters = masters and hasattr(torch.Tensor, "grad_dtype")
        dtype = torch.float16 if masters else torch.float32
        zeros = (torch.zeros(1, dtype=dtype, device=self.device) for _ in range(OPTIMIZERS + 1))
        self.model = torch.nn.ParameterList(zeros)
        sharers = {"own": [0], "shared": [0, 1], "clipped": []}[extra]
        self.trains = [[n, OPTIMIZERS] if n in sharers else [n] for n in range(OPTIMIZERS)]
        self.optimizers = [
            torch.optim.SGD([self.model[w] for w in mine], 1, fused=is_fused)
            for mine, is_fused in zip(self.trains, fused, strict=True)
        ]
        for optimizer in self.optimizers if masters else ():
            use_master_weights(optimizer, self.model)
        self.clips = extra == "clipped"
        self.scaler = GradScaler(
            self.device,
            256,
            growth_interval=1 if classic else None,
            min_scale=16,
            max_scale=4096,
            patience=10**6,
            max_norm=MAX_NORM if self.clips else None,
        )
        self.in_fp16 = masters
        # For each weight: None, UNKNOWN, or the values that its gradient may rightly have.
        self.true = [None] * (OPTIMIZERS + 1)
        # For each optimizer: "new", "unscaled", "raised" or "used".
        self.stages = ["used"] * OPTIMIZERS
        self.saw_nonfinite = [False] * OPTIMIZERS
        self.may_update = False
        self.calls = 0
        self.was_reached = set()
        self.set_by_hand_last = set()

    def values_of(self, n):
        return [self.true[w] for w in self.trains[n]]

    def is_judged(self, n):
        # Gradients that are set by hand may be rewritten unseen, so using them twice is allowed.
        is_ambiguous = self.stages[n] == "used" and n in self.set_by_hand_last
        return UNKNOWN not in self.values_of(n) and not is_ambiguous

    def note_check(self, n):
        values = [value for each in self.values_of(n) for value in each or ()]
        self.saw_nonfinite[n] = not all(map(math.isfinite, values))

    def clipped(self, values):
        return {min(v, MAX_NORM) if self.clips and math.isfinite(v) else v for v in values}

    def loss(self, reached):
        return sum(self.model[w].float().sum() * value for w, value in reached.items())

    @rule(reached=reached)
    def backward(self, reached):
        self.calls += 1
        if self.calls > SEARCHED_UPDATES:
            reached = {w: value for w, value in reached.items() if w in self.was_reached}
        if not reached:
            return
        self.scaler.scale(self.loss(reached)).backward()
        self.was_reached |= reached.keys()
        for n, mine in enumerate(self.trains):
            if self.stages[n] == "raised":
                self.may_update = False  # The broken step is ended for the user.
                for w in mine:  # Its batch is given up, once a pass may have reached it.
                    if isinstance(self.true[w], set):
                        self.true[w] = self.true[w] | {0.0}
            if reached.keys() & mine:
                self.stages[n] = "new"
                self.set_by_hand_last.discard(n)
        for w, value in reached.items():
            if self.true[w] != UNKNOWN:
                added = {value, INF} if value == LARGE and self.in_fp16 else {value}
                self.true[w] = {old + new for old in self.true[w] or {0.0} for new in added}

    @rule(n=which, set_to_none=st.booleans(), through_model=st.booleans())
    def zero_grad(self, n, set_to_none, through_model):
        (self.model if through_model else self.optimizers[n]).zero_grad(set_to_none)
        for w in range(OPTIMIZERS + 1) if through_model else self.trains[n]:
            self.true[w] = None if self.model[w].grad is None else {0.0}

    @rule(n=which)
    def unscale(self, n):
        if not self.is_judged(n) or self.stages[n] == "raised":
            return
        self.calls += 1
        try:
            self.scaler.unscale_(self.optimizers[n])
        except RuntimeError:
            assert self.stages[n] != "new", "unscale_() refused new gradients"
            return
        if self.stages[n] == "new" and any(self.values_of(n)):
            self.stages[n], self.may_update = "unscaled", True
            self.note_check(n)
            for w in self.trains[n]:
                if self.true[w] is not None:
                    self.true[w] = self.clipped(self.true[w])
                    self.expect(self.model[w].grad.item(), self.true[w], self.saw_nonfinite[n])

    @staticmethod
    def expect(got, values, unless):
        assert unless or any(got == pytest.approx(value, rel=2e-3) for value in values), (
            got,
            values,
        )

    @rule(n=which, raises=st.sampled_from([None, None, None, "before", "after"]))
    def step(self, n, raises):
        if not self.is_judged(n):
            return
        self.calls += 1
        optimizer, stage = self.optimizers[n], self.stages[n]
        has_gradients = any(self.values_of(n))
        if stage != "unscaled" and stage != "raised":
            self.note_check(n)
        for weight in self.model:
            weight.data.zero_()

        def fail(*_):
            raise Planted

        hooks = {
            "before": optimizer.register_step_pre_hook,
            "after": optimizer.register_step_post_hook,
        }
        try:
            with hooks[raises](fail) if raises else contextlib.nullcontext():
                self.scaler.step(optimizer)
        except Planted:
            self.stages[n] = "raised"
            for w in self.trains[n]:
                self.true[w] = self.true[w] and self.true[w] | self.clipped(self.true[w])
            return
        except RuntimeError:
            assert stage in ("used", "raised") or not has_gradients, "step() refused new gradients"
            assert not any(weight.item() for weight in self.model)
            return
        assert has_gradients or stage != "new", "an optimizer without gradients was stepped"
        self.stages[n], self.may_update = "used", True
        moves = [-self.model[w].item() for w in self.trains[n]]
        assert all(map(math.isfinite, moves)), "a gradient that is not finite was applied"
        skipped = self.saw_nonfinite[n] and not any(moves)
        for w, move in zip(self.trains[n], moves, strict=True):
            self.expect(move, self.clipped(self.true[w] or {0.0}), skipped)
            self.true[w] = self.true[w] and self.true[w] | self.clipped(self.true[w])

    @rule(new_scale=st.sampled_from([None, None, None, 16, 4096]))
    def update(self, new_scale):
        self.calls += 1
        try:
            self.scaler.update(new_scale)
        except RuntimeError:
            assert not self.may_update, "update() was refused after a step"
        self.may_update = False

    @rule(scale=st.sampled_from([None, 32, 2048]))
    def load_a_checkpoint(self, scale):
        self.calls += 1
        state = self.scaler.state_dict() | ({"scale": scale} if scale else {})
        saved = self.scaler.get_scale()
        self.scaler.load_state_dict(state)
        assert scale in (None, saved, self.scaler.get_scale()), "an edited scale was ignored"
        self.may_update = False

    def set_by_hand(self, reached):
        self.scaler.scale(torch.ones((), device=self.device))
        for w, value in reached.items():
            self.model[w].grad = torch.full_like(self.model[w], self.scaler.get_scale()) * value
            self.true[w] = {value, INF} if value == LARGE and self.in_fp16 else {value}
        self.stages = ["new" if reached.keys() & mine else "used" for mine in self.trains]
        self.set_by_hand_last = set(range(OPTIMIZERS))
        self.may_update = False

    @rule(
        reached=reached,
        way=st.sampled_from(["set to None", "zeroed", "by hand"]),
        unscales=st.booleans(),
        each=st.booleans(),
    )
    def a_whole_batch(self, reached, way, unscales, each):
        """As a loop would run it, whatever came before. With `each`, as accelerate would."""
        self.zero_grad(0, way != "zeroed", through_model=True)
        (self.set_by_hand if way == "by hand" else self.backward)(reached)
        stepped = [n for n in range(OPTIMIZERS) if self.stages[n] == "new"]
        for n in stepped if unscales else ():
            self.unscale(n)
        for n in stepped:
            self.step(n, None)
            if each or n == stepped[-1]:
                self.update(None)
            if each:
                self.zero_grad(n, way != "zeroed", through_model=False)

    @precondition(lambda self: self.calls < SEARCHED_UPDATES)
    @rule(reached=reached, line=st.integers(1, 700), unscales=st.booleans())
    def ctrl_c_in_a_batch(self, reached, line, unscales):
        self.calls += 2 * OPTIMIZERS
        with interrupted_at(line), contextlib.suppress(RuntimeError):
            self.scaler.scale(self.loss(reached)).backward()
            for optimizer, mine in zip(self.optimizers, self.trains, strict=True):
                if reached.keys() & mine:
                    if unscales:
                        self.scaler.unscale_(optimizer)
                    self.scaler.step(optimizer)
            self.scaler.update()
        self.true = [UNKNOWN] * (OPTIMIZERS + 1)
        self.stages, self.may_update = ["raised"] * OPTIMIZERS, False


def run(machine, examples):
    limits = settings(
        max_examples=EXAMPLES or examples,
        stateful_step_count=25,
        deadline=None,
        derandomize=not EXAMPLES,
        database=None,
        phases=[Phase.generate] if "SCALEKEEPER_NO_SHRINKING" in os.environ else list(Phase),
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=limits)


def test_on_the_host():
    run(AnyOrder, 400)


@needs_device
@pytest.mark.gpu
def test_on_the_device():
    run(type("OnDevice", (AnyOrder,), {"device": DEVICE}), 100)
