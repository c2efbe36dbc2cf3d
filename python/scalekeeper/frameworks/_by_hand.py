"""A scaler that was assigned to `accelerator.scaler`, without `attach`.

Outside fp16, accelerate scales the loss with it, and then clips without unscaling. The scaler is
never told whose it is, so it looks at who has called it. Under DeepSpeed nobody calls it, so only
the assignment itself can be seen.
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


def watch_assignments() -> None:
    """Call this when a scaler is made."""
    kind = getattr(sys.modules.get("accelerate"), "Accelerator", None)
    if kind is not None and "scaler" not in vars(kind):
        kind.scaler = _Assignments()


class _Assignments:
    """It has no `__get__`, so each accelerator's scaler is read as before."""

    def __set__(self, accelerator: Any, scaler: Any) -> None:
        vars(accelerator)["scaler"] = scaler
        is_ours = hasattr(scaler, "_engine") and scaler.is_enabled()
        if is_ours and "state" in vars(accelerator) and accelerator.distributed_type == "DEEPSPEED":
            _attach_in_place_of(scaler, accelerator)


def _attach_in_place_of(scaler: Any, accelerator: Any) -> None:
    """With the scaler's settings. The scaler then tells of the engine's run."""
    from ._handle import MARK
    from .accelerate import attach

    if hasattr(accelerator, MARK):
        return
    options = {key: value for key, value in scaler._settings.items() if value is not None}
    if (watch := scaler._engine.model_watch) is not None:
        options |= watch.options
    handle = attach(accelerator, record=scaler._options["record"], **options)
    scaler._engine.close()
    scaler._engine.model_watch = None
    scaler._read, scaler.reset = lambda: handle._source._read(), handle.reset
