"""Lets `scalekeeper audit` drive a Python scaler: python -m scalekeeper.adapter NAME.

NAME is torch, deepspeed, megatron, scalekeeper, or MODULE:CALLABLE for a function without
arguments that returns anything with GradScaler's methods.
"""

import copy
import logging
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import GradScaler
from . import targets

FACTORIES: dict[str, Callable[[], Any]] = {
    "torch": lambda: torch.amp.GradScaler("cpu"),
    "deepspeed": targets.DeepSpeed,
    "megatron": targets.Megatron,
    "scalekeeper": lambda: GradScaler("cpu"),
}

# These are bugs, and end the audit. Any other error is the scaler stopping the run.
ACCIDENTS = (AttributeError, NameError, TypeError, ZeroDivisionError)


class Descent(torch.optim.Optimizer):
    """Gradient descent with momentum on one weight, which notes the gradient that it is given."""

    def __init__(self) -> None:
        self.weight = torch.nn.Parameter(torch.ones(1))
        super().__init__([self.weight], {"lr": 0.5})
        self.momentum = self.state[self.weight]["momentum_buffer"] = torch.ones(1)
        self.given: float | None = None

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        self.given = 0.0 if self.weight.grad is None else self.weight.grad.item()
        self.weight.data.sub_(self.momentum.mul_(0.5).add_(self.given), alpha=0.5)

    step.hooked = True  # type: ignore[attr-defined]  # PyTorch's profiling wrapper is slow.

    def put_back(self) -> bool:
        """Returns whether there was anything to put back."""
        changed = self.weight.item() != 1 or self.momentum.item() != 1
        if changed:
            self.weight.data.fill_(1)
            self.momentum.fill_(1)
        self.weight.grad = self.given = None
        return changed


class Adapter:
    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory = factory
        self._scaler: Any = None
        self._optimizer = Descent()
        self._errors: set[type] = set()

    def start(self) -> str:
        self._scaler = self._factory()
        keys = ("min_scale", "max_scale", "patience")
        promises = {key: getattr(self._scaler, key, None) for key in keys}
        said = [f"{key}={value}" for key, value in promises.items() if value is not None]
        return " ".join([f"ready scale={self._scaler.get_scale()}", *said])

    def step(self, loss: str, gradient: str) -> str:
        scaler, optimizer, weight = self._scaler, self._optimizer, self._optimizer.weight
        try:
            # Its derivative is 1, so the backward pass leaves the scale that it really used.
            scaler.scale((weight + (float(loss) - 1)).sum()).backward()
            assert weight.grad is not None
            scaled = torch.tensor(weight.grad.item() * float(gradient), dtype=torch.float64)
            weight.grad.copy_(scaled)
            scaler.step(optimizer)
            scaler.update()
        except ACCIDENTS:
            raise
        except Exception as error:
            if type(error) not in self._errors:
                self._errors.add(type(error))
                print(f"Counted as stopping the run: {error!r}"[:200], file=sys.stderr)
            optimizer.put_back()
            return f"stopped scale={scaler.get_scale()}"
        verb = "skipped" if optimizer.given is None else f"applied gradient={optimizer.given}"
        answer = f"{verb} scale={scaler.get_scale()} changed={optimizer.put_back():d}"
        if (last := getattr(scaler, "last_step", None)) is not None:
            answer += f" said_skipped={bool(last.skipped):d}"
        return answer

    def resume(self) -> str:
        if not hasattr(self._scaler, "state_dict"):
            return "unsupported"
        saved = copy.deepcopy(self._scaler.state_dict())
        self._scaler = self._factory()
        self._scaler.load_state_dict(saved)
        return "resumed"


def main(arguments: list[str]) -> int:
    if len(arguments) != 1 or not (arguments[0] in FACTORIES or ":" in arguments[0]):
        print(__doc__, file=sys.stderr)
        return 2
    # Whatever the scaler prints must not be taken for an answer.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    adapter = Adapter(FACTORIES.get(arguments[0]) or pkgutil.resolve_name(arguments[0]))
    requests: dict[str, Callable[..., str]] = {
        "start": adapter.start,
        "step": adapter.step,
        "resume": adapter.resume,
    }
    for line in sys.stdin:
        verb, *values = line.split()
        answers.write(requests[verb](*values) + "\n")
    return 0
