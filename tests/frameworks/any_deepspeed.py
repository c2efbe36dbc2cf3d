"""Imports whichever DeepSpeed is on the path, though it may be older than this PyTorch."""

import contextlib
import importlib

import torch

# Older releases decorate functions with this, which PyTorch has removed.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function

deepspeed = importlib.import_module("deepspeed")
with contextlib.suppress(ImportError):  # It is slow, and each rank's first engine would import it.
    importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")


def _waiting(gather):
    def waits(*args, **kwargs):
        if (work := gather(*args, **kwargs)) is not None:
            work.wait()
        return work

    return waits


# Older releases wait only for the last of several gathers, which gloo may finish in any order.
backend = importlib.import_module("deepspeed.comm.torch").TorchBackend
backend.all_gather = _waiting(backend.all_gather)
backend.all_gather_into_tensor = _waiting(backend.all_gather_into_tensor)
