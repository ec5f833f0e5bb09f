"""Records the operators that a function calls, to call them again without its Python code."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from mbaops import _compat

# The first hands over a tensor that Python has filled, and the second takes a place in memory.
_UNREPEATABLE = torch.ops.aten.lift_fresh, torch.ops.aten.as_strided
# Torch notes in a global that operators are watched. Two watches at once could leave that set.
_recording = threading.Lock()


class _Slot(int):
    """Stands for a tensor that was computed from the input, which is slot 0."""


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested lists, tuples and dicts, with the function applied to all else in them."""
    if type(value) in (list, tuple):
        return type(value)([map_leaves(function, item) for item in value])
    if isinstance(value, dict):
        return type(value)({key: map_leaves(function, item) for key, item in value.items()})
    return function(value)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


class _Step(NamedTuple):
    op: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    #: The positions of the arguments that hold slots.
    variable: list[int]
    #: The slots that no later step reads.
    spent: list[int]


class Tape(NamedTuple):
    """The results of each step take the next slots. Any other tensor is kept as a constant."""

    steps: list[_Step]
    result: Any

    def __call__(self, x: Tensor) -> Any:
        values: list[Any] = [x]

        def read(value: Any) -> Any:
            return values[value] if type(value) is _Slot else value

        for op, template, options, variable, spent in self.steps:
            arguments = list(template)
            for position in variable:
                arguments[position] = map_leaves(read, arguments[position])
            out = op(*arguments, **map_leaves(read, options)) if options else op(*arguments)
            values += out if isinstance(out, (tuple, list)) else (out,)
            for slot in spent:
                values[slot] = None
        return map_leaves(read, self.result)


def record(function: Callable[[Tensor], Any], x: Tensor) -> tuple[Any, Tape | None]:
    """``function(x)``, and its tape unless the calls could depend on the values in a tensor.

    There is also no tape while another is being recorded.
    """
    if not _recording.acquire(blocking=False):
        return function(x), None
    try:
        return _record(function, x)
    finally:
        _recording.release()


def _record(function: Callable[[Tensor], Any], x: Tensor) -> tuple[Any, Tape | None]:
    slots, steps, last_uses = WeakTensorKeyDictionary({x: _Slot(0)}), list[_Step](), {0: -1}
    repeatable = True

    def name(value: Any) -> Any:
        if not isinstance(value, Tensor) or value not in slots:
            return value
        last_uses[slots[value]] = len(steps)
        return slots[value]

    def watch(op: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        nonlocal repeatable
        template, named_options = map_leaves(name, (arguments, options))
        out = op(*arguments, **options)
        for value in out if isinstance(out, (tuple, list)) else (out,):
            slot = _Slot(len(last_uses))
            last_uses[slot] = len(steps)
            if isinstance(value, Tensor):
                slots[value] = slot
            elif value is not None:
                repeatable = False  # a number has reached Python
        if torch.Tag.dynamic_output_shape in op.tags or op.overloadpacket in _UNREPEATABLE:
            repeatable = False
        variable = [i for i, held in enumerate(template) if _Slot in map(type, _leaves(held))]
        steps.append(_Step(op, template, named_options, variable, []))
        return out

    with _compat.OperatorWatch(watch):
        out = function(x)
    result = map_leaves(name, out)
    for slot, index in last_uses.items():
        if 0 <= index < len(steps):
            steps[index].spent.append(slot)
    computed = all(type(leaf) is _Slot or leaf is None for leaf in _leaves(result))
    return out, Tape(steps, result) if steps and repeatable and computed else None
