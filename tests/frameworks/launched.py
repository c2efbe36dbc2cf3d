"""Two processes, as a launcher would leave them for a framework."""

import importlib
import os

import torch
from deepspeed_engines import prepared
from helpers import on_ranks


def _as_launched(rank, job, *arguments):
    """The process group is there already, so nothing uses this address."""
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    for package in ("pytorch", "fabric"):  # Lightning allows DeepSpeed only on a GPU.
        strategy = importlib.import_module(f"lightning.{package}.strategies.deepspeed")
        strategy.CUDAAccelerator, strategy._validate_device_index_selection = object, len
        strategy.DeepSpeedStrategy.root_device = torch.device("cpu", 0)
    return prepared(rank, job, *arguments)


def on_two_ranks(job, *arguments):
    preload = ["deepspeed", "lightning", "peft", "transformers.trainer"]
    return on_ranks(2, _as_launched, job, *arguments, preload=preload)
