"""`scalekeeper.attach`, for a DeepSpeed engine alone."""

from .frameworks.deepspeed import Plugin, attach

__all__ = ["Plugin", "attach"]
