"""The paths that a run has seen, one `Node` each."""

from __future__ import annotations

import itertools

from otel_steptime.diagnostics import describe, warn

MAX_PATHS = 10_000
FOLDED = "(more names)"
_CATEGORIES = {"data": "data", "forward": "compute", "backward": "compute", "optimizer": "compute"}


class Node:
    """A path of names with its category. `order` is its place among all, first seen first."""

    __slots__ = ("category", "children", "name", "order", "parent", "path")

    def __init__(self, parent: Node | None, name: str, category: str, order: int) -> None:
        self.parent = parent
        self.name = name
        self.category = category
        self.order = order
        self.path: tuple[str, ...] = (*parent.path, name) if parent else ()
        # By name, or by name and category where one was given.
        self.children: dict[object, Node] = {}


class Tree:
    def __init__(self) -> None:
        self.root = Node(None, "", "other", 0)
        self._order = itertools.count(1)
        self._full = False

    def child(self, parent: Node, name: object, category: object = None) -> Node:
        if category is None and type(name) is str and name in parent.children:
            return parent.children[name]
        name = _text(name, "name")
        if category is not None:
            category = _text(category, "category")
        key = name if category is None else (name, category)
        node = parent.children.get(key)
        if node is not None:
            return node
        if self._full and name != FOLDED:
            warn(
                f"more than {MAX_PATHS:,} distinct section paths: new names are counted as "
                f"{FOLDED!r}. Put what changes, such as a step number, in attributes."
            )
            return self.child(parent, FOLDED)
        order = next(self._order)
        self._full = order >= MAX_PATHS
        category = category or _CATEGORIES.get(name, parent.category)
        return parent.children.setdefault(key, Node(parent, name, category, order))


def _text(value: object, what: str) -> str:
    text = describe(value)
    if not isinstance(value, str):
        warn(
            f"a section's {what} must be a string, got {type(value).__name__}: using {text!r}.",
            key=("not text", what),
        )
    return text
