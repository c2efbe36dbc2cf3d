"""Tells which module and line an operation belongs to, from Python's stack and with no hooks."""

import functools
import inspect
import os
import sys
import traceback
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from ._modules import names_by_id, unwrapped
from ._origin import Phase

LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
# Far more than any step has. It bounds the memory of a trace that no step ever ends.
MAX_NODES = 1 << 21


class Place(NamedTuple):
    module: nn.Module | None = None
    file: str = ""
    line: int = 0
    # What the model asked for, if another dispatch mode made this operation out of it.
    requested: Any = None

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""


@functools.lru_cache(maxsize=4096)
def _is_library(file: str) -> bool:
    return file.startswith(LIBRARIES) or file.startswith("<eval_with_key>")


def _is_mode(code: CodeType) -> bool:
    return code.co_name == "__torch_dispatch__" and not _is_library(code.co_filename)


def _methods_of(kind: type) -> list[CodeType]:
    functions = [inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each)]
    return [each.__code__ for each in functions if inspect.isfunction(each)]


@functools.lru_cache(maxsize=64)
def _own_methods(kind: type) -> frozenset[CodeType]:
    bases = (base for base in kind.__mro__ if base not in nn.Module.__mro__)
    return frozenset(code for base in bases for code in _methods_of(base))


def in_method_of(model: nn.Module) -> bool:
    """Such as its `forward`, or Lightning's `training_step`."""
    kind: type = type(unwrapped(model))
    methods = _own_methods(kind)
    return any(frame.f_code in methods for frame, _ in traceback.walk_stack(sys._getframe()))


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class Places:
    def __init__(self, model: nn.Module) -> None:
        self.names = names_by_id(model)
        # Reading a frame's variables keeps them alive, so no other frames are read.
        kinds = {base for module in model.modules() for base in type(module).__mro__}
        self._methods = {id(code): code for kind in kinds for code in _methods_of(kind)}
        self._next_node = torch.autograd._get_sequence_nr()
        self._nodes: dict[int, Place] = {}  # By the sequence number of the autograd node.
        # Nodes made in a backward pass, as by checkpointing, with that pass's id. On a GPU another
        # thread numbers them, so their numbers may repeat those above.
        self._recomputed: dict[int, tuple[Place, int]] = {}

    def here(self) -> Place:
        file, line, requested = "", 0, None
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_name != "_engine_run_backward":
            code = frame.f_code
            if _is_mode(code):
                file, requested = "", frame.f_locals.get(code.co_varnames[1])
            elif not file and not _is_library(code.co_filename):
                file, line = code.co_filename, frame.f_lineno
            if id(code) in self._methods and code.co_argcount:
                module = frame.f_locals.get(code.co_varnames[0])
                if id(module) in self.names:
                    return Place(module, *self._user_line(frame, file, line), requested)
            frame = frame.f_back
        return Place(None, file, line, requested)

    @staticmethod
    def _user_line(frame: FrameType | None, file: str, line: int) -> tuple[str, int]:
        while not file and frame is not None:
            if not _is_library(frame.f_code.co_filename):
                return frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        return file, line

    def note_new_nodes(self) -> None:
        """Autograd makes an operation's node just before the operation runs."""
        end = torch.autograd._get_sequence_nr()
        if in_backward():
            if torch.is_grad_enabled():
                place = self.of_operation(None)[0]
                self._recomputed[end - 1] = place, torch._C._current_graph_task_id()
        elif end != self._next_node and len(self._nodes) < MAX_NODES:
            self._nodes.update(dict.fromkeys(range(self._next_node, end), self.here()))
            self._next_node = end

    def skip_to_now(self) -> None:
        """Forgets the nodes that were made while nothing was traced."""
        self._next_node = torch.autograd._get_sequence_nr()
        self._recomputed.clear()

    def of_operation(self, operation: Any) -> tuple[Place, str, Phase]:
        """The running operation's place in the forward pass, its name and its phase."""
        place = self.here()
        node = torch._C._current_autograd_node()
        if node is None or place.module is not None:
            name = getattr(place.requested or operation, "overloadpacket", operation)
            return place, str(name), "forward"
        number = node._sequence_nr()
        recomputed, task = self._recomputed.get(number, (None, None))
        if recomputed is None or task == torch._C._current_graph_task_id():
            return self._nodes.get(number, Place()), node.name(), "backward"
        return recomputed, node.name(), "backward"
