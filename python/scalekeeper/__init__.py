"""A verified loss scaler for mixed-precision training."""

# First, so that the kernels share its OpenMP threads.
import torch  # noqa: F401

from ._grad_scaler import GradScaler
from ._native import CheckpointError
from ._reporting import StepResult, TrainingFailed
from .masters import use_master_weights

__all__ = ["CheckpointError", "GradScaler", "StepResult", "TrainingFailed", "use_master_weights"]
