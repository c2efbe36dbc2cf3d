import contextlib
import gc
import logging
import math
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from scalekeeper import _native

ROOT = Path(__file__).parents[2]
NAN, INF = math.nan, math.inf
# Tests marked `gpu` run on this device: a GPU, or the CPU while the emulator stands in for one.
EMULATED = _native.EMULATED
DEVICE = "cpu" if EMULATED else "cuda"
needs_device = pytest.mark.skipif(not EMULATED and not torch.cuda.is_available(), reason="no GPU")
needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 needs PyTorch 2.6")
needs_masters = pytest.mark.skipif(torch.__version__ < "2.10", reason="masters need PyTorch 2.10")


@contextlib.contextmanager
def no_waiting():
    """Neither our code nor PyTorch's may wait for the device."""
    before = _native.host_waits()
    with contextlib.ExitStack() as stack:
        if not EMULATED:
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield
    assert _native.host_waits() == before


@contextlib.contextmanager
def warnings_logged():
    """What a user sees with Python's default logging."""
    said, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("scalekeeper")
    handler.emit = lambda record: said.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield said
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def interrupted_at(line):
    """Presses Ctrl-C at the nth line that the package runs."""
    lines = iter(range(1, 10**9))

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("scalekeeper"):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    gc.disable()  # An earlier scaler's finalizer would swallow the interrupt.
    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(None)
        gc.enable()
        torch.set_grad_enabled(True)


def mlp(seed=0, device="cpu"):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1)
    return torch.nn.Sequential(*layers).to(device)


def loss_of(model, step, device="cpu", dtype=torch.float16):
    inputs = torch.randn(12, 8, generator=torch.Generator().manual_seed(step)).to(device)
    with torch.autocast(device, dtype):
        return torch.nn.functional.mse_loss(model(inputs).float(), inputs[:, :1].abs())


def step_on(scaler, optimizer, loss):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def train(scaler, model, optimizer, steps, device="cpu"):
    for step in steps:
        step_on(scaler, optimizer, loss_of(model, step, device))


def step_with(scaler, optimizer, gradient, loss=1.0):
    """A step whose first parameter has this true gradient."""
    weight = optimizer.param_groups[0]["params"][0]
    weight.grad = torch.full_like(weight, gradient) * scaler.scale(torch.tensor(1.0)).item()
    scaler.scale(torch.tensor(loss, device=weight.device))
    scaler.step(optimizer)
    scaler.update()


def lone_weight(kind=torch.optim.SGD, device="cpu", **settings):
    weight = torch.nn.Parameter(torch.zeros(4, device=device))
    group = {"params": [weight], "param_names": ["weight"]}  # PyTorch 2.4 takes no named pairs.
    return weight, kind([group], **({"lr": 1.0} | settings))


def weights(model):
    return torch.cat([p.detach().flatten().cpu() for p in model.parameters()])


def snippet(page, name):
    """The code block of a docs page that is marked `title=NAME`."""
    return re.search(rf"```\w+ title={name}\n(.*?)```", (ROOT / page).read_text(), re.S)[1]


def _as_rank(job, rank, size, folder, arguments):
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size)
    )
    torch.set_num_threads(1)
    try:
        dist.init_process_group(
            "gloo", f"file://{folder}/store", timedelta(seconds=120), size, rank
        )
        result = job(rank, *arguments)
        torch.save(("ok", result), f"{folder}/{rank}")
        with contextlib.suppress(RuntimeError):  # A rank may leave before another has heard.
            dist.barrier()
    except BaseException:
        torch.save(("error", traceback.format_exc()), f"{folder}/{rank}")
    os._exit(0)


def on_ranks(size, job, *arguments, preload=()):
    """Runs `job(rank, *arguments)` in real processes over loopback, and returns their results."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["scalekeeper", "torch._dynamo", "pytest", *preload])
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_as_rank, args=(job, rank, size, folder, arguments))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(240)
            process.kill()
        outcomes = [torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(size)]
    errors = [text for kind, text in outcomes if kind == "error"]
    assert not errors, errors[0]
    return [result for _, result in outcomes]


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
