"""`attach`, with one module for each framework. None of them is imported before it is needed."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._handle import Handle

# For a class's top-level package and name, the module that serves it and its subclasses.
SERVED = {
    ("transformers", "Trainer"): "transformers",
    ("accelerate", "Accelerator"): "accelerate",
    ("lightning", "Trainer"): "lightning",
    ("pytorch_lightning", "Trainer"): "lightning",
    ("lightning", "Fabric"): "fabric",
    ("lightning_fabric", "Fabric"): "fabric",
    ("deepspeed", "DeepSpeedEngine"): "deepspeed",
}


def attach(target: Any, **options: Any) -> "Handle":
    """Takes over a framework's loss scaling under fp16, and guards its steps in any other type.

    Args:
        target: A Hugging Face `Trainer`, an `Accelerator`, a Lightning `Trainer` or `Fabric`, or a
            DeepSpeed engine. docs/frameworks.md says what happens in each.
        options: The keywords of `GradScaler`. The precision, the model and the process group come
            from the target.

    Returns a handle with `state`, `last_step`, `metrics()`, `get_scale()` and `reset()`.
    """
    for kind in type(target).__mro__:
        if name := SERVED.get((kind.__module__.partition(".")[0], kind.__name__)):
            handle: Handle = importlib.import_module(f".{name}", __name__).attach(target, **options)
            return handle
    raise TypeError(
        f"the target is a {type(target).__name__}, but must be a Hugging Face Trainer, an "
        "Accelerator, a Lightning Trainer or Fabric, or a DeepSpeed engine; in a loop of your own, "
        "use scalekeeper.GradScaler"
    )
