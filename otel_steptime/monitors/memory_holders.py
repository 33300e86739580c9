"""Finds the variable of the job's that grows.

It runs none of the job's code, keeps nothing, and stops after a few milliseconds. It goes from the
variables to their members, so what it has no time for lies deepest.
"""

from __future__ import annotations

import gc
import itertools
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from otel_steptime._util.attributes import has_plain_attributes
from otel_steptime._util.diagnostics import describe
from otel_steptime._util.frame_variables import forget_variables, may_hold_its_variables
from otel_steptime._util.torch_state import node_number
from otel_steptime._util.user_code import is_own

_MAX_VARIABLES, _MAX_MEMBERS, _MAX_NODES, _DEPTH = 1500, 96, 2000, 3
_MAX_PARTS = 256  # that are weighed of one item
_MAX_NAME = 80
_LIMIT_S = 0.005
_CONTAINERS = (list, deque, dict, set)


class VariableSize(NamedTuple):
    """How much one variable holds at one moment."""

    amount: int  # of items, of a graph's nodes, or of bytes
    kind: str  # items, graph, bytes or figures
    item_bytes: int = 0  # of the latest item
    item_has_graph: bool = False
    is_bounded: bool = False


def sizes(roots: Mapping[str, object]) -> dict[str, VariableSize]:
    """Measure `roots`, and the variables of the user's functions that run on this thread."""
    waiting: deque[tuple[str, Any, int]] = deque()
    until = time.thread_time() + _LIMIT_S
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_own(frame.f_code.co_filename):
            names = dict(itertools.islice(frame.f_globals.items(), _MAX_VARIABLES))
            if not may_hold_its_variables(frame.f_code):
                names = {**names, **frame.f_locals}
                forget_variables(frame)
            waiting += [(name, value, 1) for name, value in names.items() if _is_name(name)]
    waiting += [(name, value, 1) for name, value in roots.items()]  # a variable's name is better
    found, seen = dict[str, VariableSize](), set[int]()
    while waiting and len(seen) < _MAX_VARIABLES and time.thread_time() < until:
        name, value, depth = waiting.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            if size := _size_of(value):
                found[describe(name)] = _joined(found.get(describe(name)), size)
            if depth < _DEPTH:
                waiting += [(name + step, each, depth + 1) for step, each in _members(value)]
    figures: list[int] = getattr(sys.modules.get("matplotlib.pyplot"), "get_fignums", list)()
    return (
        found | {"matplotlib.pyplot": VariableSize(len(figures), "figures")} if figures else found
    )


def _is_name(key: object) -> bool:
    return type(key) is str and len(key) <= _MAX_NAME and key.isidentifier() and key[:2] != "__"


def _joined(first: VariableSize | None, second: VariableSize) -> VariableSize:
    """Add up two values of a dict whose keys have no name, and that so count as one variable."""
    if first is None or first.kind != second.kind:
        return first or second
    amount = first.amount + second.amount
    all_bytes = first.amount * first.item_bytes + second.amount * second.item_bytes
    return first._replace(amount=amount, item_bytes=all_bytes // max(1, amount))


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        for key, each in itertools.islice(dict.items(value), _MAX_MEMBERS):
            if _is_name(key):
                yield f"[{key!r}]", each
            elif issubclass(type(each), _CONTAINERS):
                yield "[...]", each
    elif has_plain_attributes(kind):
        for key, each in itertools.islice(
            object.__getattribute__(value, "__dict__").items(), _MAX_MEMBERS
        ):
            if _is_name(key):
                yield f".{key}", each


def _size_of(value: Any) -> VariableSize | None:
    if type(value) is itertools.cycle:  # it keeps all that it has given out
        value = next((each for each in gc.get_referents(value) if type(each) is list), None)
    if _is_tensor(value) and value.grad_fn is not None:
        return VariableSize(_nodes_behind(value), "graph")
    if _is_tensor(value) or _is_array(value):
        return VariableSize(sum(_buffers_of(value)[0].values()), "bytes")
    base: Any = next((each for each in _CONTAINERS if issubclass(type(value), each)), None)
    if base is None or not (length := base.__len__(value)):
        return None
    latest: list[Any] = []
    if base is not set:
        items = reversed(dict.values(value)) if base is dict else base.__reversed__(value)
        latest += itertools.islice(items, 2)
    return VariableSize(
        length, "items", *_added_by_last(latest), base is deque and value.maxlen is not None
    )


def _added_by_last(latest: list[Any]) -> tuple[int, bool]:
    """Return the bytes that only the newest item keeps alive, and whether it holds a graph."""
    if not latest:
        return 0, False
    newest, has_graph = _buffers_of(latest[0])
    shared = _buffers_of(latest[1])[0] if len(latest) > 1 else {}
    return sum(size for key, size in newest.items() if key not in shared), has_graph


def _buffers_of(item: Any) -> tuple[dict[int, int], bool]:
    """Return the sizes of the buffers that it keeps alive, by address, and whether it has a graph.

    A view keeps all of its base alive. Of a large nest, only the first parts count.
    """
    parts, buffers, has_graph = [(item, 0)], {}, False
    for part, depth in parts:  # the list grows meanwhile
        if _is_tensor(part):
            if part.layout is sys.modules["torch"].strided:
                storage = part.untyped_storage()
                buffers[storage.data_ptr()] = storage.nbytes()
            has_graph |= part.grad_fn is not None
        elif _is_array(part) and (_is_array(part.base) or _is_tensor(part.base)):
            parts.append((part.base, depth))
        elif _is_array(part):
            buffers[id(part)] = part.nbytes
        elif type(part) in (str, bytes):
            buffers[id(part)] = len(part)
        elif depth < _DEPTH and len(parts) < _MAX_PARTS and type(part) not in (int, float):
            parts += [(each, depth + 1) for each in _parts_of(part)]
    return buffers, has_graph


def _parts_of(item: Any) -> Iterable[Any]:
    for base in (list, tuple):
        if issubclass(type(item), base):
            return itertools.islice(base.__iter__(item), _MAX_MEMBERS)
    return (each for _, each in _members(item))


def _is_tensor(value: Any) -> bool:
    """Whether this is a plain tensor. Reading a subclass's attributes might run the job's code."""
    return type(value) is getattr(sys.modules.get("torch"), "Tensor", None)


def _is_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _nodes_behind(tensor: Any) -> int:
    """Count the nodes of a tensor's graph along each node's oldest input, as a leak grows."""
    node, count = tensor.grad_fn, 0
    while node is not None and count < _MAX_NODES:
        count += 1
        inputs = [
            each for each, _ in node.next_functions if each is not None and each.next_functions
        ]
        node = min(inputs, key=node_number, default=None)
    return count


def grown(
    before: dict[str, VariableSize], after: dict[str, VariableSize], steps: int
) -> list[tuple[str, VariableSize, float]]:
    """Return each variable that has grown in those steps, with its size and its growth per step."""
    found = []
    for name, size in after.items():
        if (earlier := before.get(name)) and earlier.kind == size.kind:
            each_step = (size.amount - earlier.amount) / max(1, steps)
            if size.kind == "graph" and size.amount >= _MAX_NODES:
                each_step = 1
            if each_step > (0.5 if size.kind == "graph" else 0):
                found.append((name, size, each_step))
    return sorted(found, key=lambda each: each[1].amount)  # a graph's source before what uses it
