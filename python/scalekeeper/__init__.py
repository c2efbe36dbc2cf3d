"""A verified loss scaler for mixed-precision training."""

# First, so that the kernels share its OpenMP threads.
import torch  # noqa: F401

from ._grad_scaler import GradScaler
from ._native import CheckpointError
from ._reporting import StepResult, TrainingFailed
from .frameworks import attach
from .masters import use_master_weights
from .origin import Origin, keep_in_fp32, locate

__all__ = [
    "CheckpointError",
    "GradScaler",
    "Origin",
    "StepResult",
    "TrainingFailed",
    "attach",
    "keep_in_fp32",
    "locate",
    "use_master_weights",
]
