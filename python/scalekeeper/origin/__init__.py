"""Finds where an Inf or NaN arose, and moves the modules that overflow to fp32."""

from ._fp32 import keep_in_fp32
from ._locate import locate
from ._origin import Origin

__all__ = ["Origin", "keep_in_fp32", "locate"]
