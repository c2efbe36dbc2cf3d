"""The cost per step under DDP, FSDP2 and DeepSpeed, beside the stock scalers, on gloo.

usage: torchrun --nproc-per-node N across_ranks.py
"""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import deepspeed
import scalekeeper.deepspeed
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

Timer = Callable[[], float]
WIDTH = 512


def network() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(24)))


def seconds(work: Callable[[], Any]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def scaler_timer(wrap: Callable[[Any], Any], ours: bool, declared: bool = False) -> Timer:
    """Only with a `declared` model do DDP's ranks exchange their findings."""
    model = wrap(network())
    optimizer = torch.optim.SGD(model.parameters(), 0)
    optimizer.step = lambda: None  # type: ignore[method-assign, assignment, misc]
    scaler: Any = torch.amp.GradScaler("cpu")
    if ours:
        scaler = scalekeeper.GradScaler("cpu", max_norm=0.1, model=model if declared else None)

    def step() -> None:
        if not ours:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=True)
        scaler.step(optimizer)
        scaler.update()

    def timer() -> float:
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(1, WIDTH)).mean()).backward()
        return seconds(step)

    return timer


def engine_timer(stage: int, ours: bool) -> Timer:
    """All of `engine.step()`, with plain SGD, in bf16, which any CPU runs."""
    model = network()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "communication_data_type": "fp32",
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**7},
    }
    optimizer = torch.optim.SGD(model.parameters(), 0)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    if ours:
        scalekeeper.deepspeed.attach(engine)

    def timer() -> float:
        engine.backward(engine(torch.ones(1, WIDTH, dtype=torch.bfloat16)).mean())
        return seconds(engine.step)

    return timer


def race(name: str, make: Callable[[bool], Timer]) -> None:
    timers = make(True), make(False)
    times = [[timer() for timer in timers] for _ in range(23)][2:]
    ours, theirs = (1e3 * statistics.median(column) for column in zip(*times, strict=True))
    if dist.get_rank() == 0:
        ranks = dist.get_world_size()
        print(f"| {name} | {ranks} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f} |", flush=True)


def main() -> None:
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    ddp = torch.nn.parallel.DistributedDataParallel
    race("DDP", lambda ours: scaler_timer(ddp, ours))
    race("DDP, with `model=`", lambda ours: scaler_timer(ddp, ours, declared=True))
    race("FSDP2", lambda ours: scaler_timer(lambda net: fully_shard(net, mesh=mesh), ours))
    race("ZeRO 0", lambda ours: engine_timer(0, ours))
    race("ZeRO 2", lambda ours: engine_timer(2, ours))
    race("ZeRO 3", lambda ours: engine_timer(3, ours))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
