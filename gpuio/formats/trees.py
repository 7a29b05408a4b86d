"""The nested state that a file holds around its tensors, whatever the file's format.

A parser decodes the state into dicts, lists, tuples and plain values. Where a tensor belongs, it
puts a `placeholder`. Where a value has to be made from other values, it puts a `Composed`.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from gpuio._runtime.gil import paced

Path = tuple[object, ...]
"""The keys and indices that lead from the top of a state to one of its values."""

NOTHING: Any = object()
"""This is what a tree has at a path that it lacks."""


class Origin(NamedTuple):
    """Where a tensor was when it was saved, if a load is to put it there again."""

    framework: str | None
    """None leaves the choice to the load."""
    on_host: bool
    """False leaves the device to the load."""
    is_required: bool = False
    """Whether the tensor is of no use elsewhere, so that it ignores the load's keywords."""


@dataclasses.dataclass(slots=True, eq=False)
class Composed:
    """A value that is `make(*parts)`, such as a sparse tensor, a set or some bytes."""

    make: Callable[..., Any]
    """It runs on the load's thread, once the tensors are read. It may raise FormatError."""
    parts: Sequence[Any] = ()
    """Each is a node of the tree in turn, so it may be a placeholder."""
    wraps_tensor: bool = False
    """Whether the value has just the elements of its first part, as a `Parameter` does."""


def placeholder(name: str) -> bytes:
    """Return what stands for a tensor in a tree. The garbage collector does not track bytes."""
    return name.encode("utf-8", "surrogatepass")


def composed_bytes(value: bytes) -> Composed:
    """Return what stands for bytes in a tree, which would otherwise be taken for a placeholder."""
    return Composed(lambda: value)


def name_in(node: Any) -> str | None:
    """Return the name of the tensor for which a node stands, if it stands for one."""
    while type(node) is Composed and node.wraps_tensor:
        node = node.parts[0]
    return node.decode("utf-8", "surrogatepass") if type(node) is bytes else None


class Tree:
    """A decoded state. It may hold a container in several places, but never within itself."""

    def __init__(
        self,
        top: Any,
        origins: Mapping[str, Origin] = MappingProxyType({}),
        containers: Sequence[Any] = (),
    ) -> None:
        self.top = top
        self.origins = origins
        """The origin of each tensor that has one, by name."""
        self.containers = containers
        """The state's long dicts and lists. If it is not rebuilt, they take long to free."""
        self._built: dict[int, tuple[Any, Any]] = {}
        """Each node that has been built, and its value, by the node's id."""

    def at(self, path: Path) -> Any:
        """Return the node at a path, or `NOTHING`."""
        node = self.top
        for key in path:
            if isinstance(node, dict):
                node = node.get(key, NOTHING)
            elif isinstance(node, list | tuple) and type(key) is int and 0 <= key < len(node):
                node = node[key]
            else:
                return NOTHING
        return node

    def name_at(self, path: Path) -> str | None:
        """Return the name of the tensor that was saved at a path, if one was."""
        return name_in(self.at(path))

    def names_below(self, node: Any) -> Iterator[str]:
        """Yield the name of every tensor that `build` needs for a node. Some may come twice."""
        stack, seen = [node], set[int]()
        while stack:
            if type(node := stack.pop()) is bytes:
                yield node.decode("utf-8", "surrogatepass")
            elif isinstance(node, _BRANCHES) and id(node) not in seen:
                seen.add(id(node))
                stack += reversed(list(paced(_children(node))))

    def build(self, node: Any, tensors: Mapping[str, Any]) -> Any:
        """Return a node's value, with these tensors in it. Dicts and lists are changed in place."""
        if type(node) is bytes:
            return tensors[node.decode("utf-8", "surrogatepass")]
        if not isinstance(node, _BRANCHES):
            return node
        if built := self._built.get(id(node)):
            return built[1]
        value = node
        if isinstance(node, dict | list):
            for key in paced(range(len(node)) if isinstance(node, list) else node):
                item = node[key]
                if (filled := self.build(item, tensors)) is not item:
                    node[key] = filled
        elif isinstance(node, Composed):
            value = node.make(*[self.build(part, tensors) for part in paced(node.parts)])
        else:
            items = [self.build(item, tensors) for item in paced(node)]
            if any(new is not old for new, old in zip(items, node, strict=True)):
                value = tuple.__new__(type(node), items)  # A named tuple keeps its class.
        self._built[id(node)] = node, value
        return value

    def rebuild(self, tensors: Mapping[str, Any]) -> Any:
        """Return the whole state, with these tensors in it."""
        return self.build(self.top, tensors)


_BRANCHES = (dict, list, tuple, Composed)


def _children(node: Any) -> Any:
    if type(node) is Composed:
        return node.parts
    return node.values() if isinstance(node, dict) else node
