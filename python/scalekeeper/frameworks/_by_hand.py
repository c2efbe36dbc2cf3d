"""A scaler that was assigned to `accelerator.scaler`, without `attach`.

Outside fp16, accelerate scales the loss with it, and then clips without unscaling. The scaler is
never told whose it is, so it looks at who has called it.
"""

import sys
import traceback
from typing import Any

from ._wrap import base_named


def mend_calling_accelerator(scaler: Any) -> None:
    """Call this when the scaler gets its first loss."""
    if "accelerate" not in sys.modules:
        return
    # These import the scaler's own module.
    from ._handle import MARK
    from .accelerate import Clipping, unscales_by_itself

    for frame, _ in traceback.walk_stack(sys._getframe()):
        caller: Any = frame.f_locals.get("self") if frame.f_code.co_name == "backward" else None
        if base_named(caller, "Accelerator") and caller.scaler is scaler:
            if not hasattr(caller, MARK) and not unscales_by_itself(caller):
                Clipping(caller, scaler)
            return
