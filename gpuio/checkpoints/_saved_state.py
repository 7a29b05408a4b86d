"""What a model's files hold besides tensors: nested state, and the metadata of modules."""

import bisect
import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from gpuio._base.caching import cached_property
from gpuio._base.errors import FormatError
from gpuio._runtime.gil import paced, sort_paced
from gpuio.checkpoints._catalog import Catalog
from gpuio.checkpoints._shard import Shard
from gpuio.formats import naming, state
from gpuio.formats.trees import NOTHING, Origin, Path, Tree, name_in, placeholder


class SavedState:
    """Looks up values by their paths. In a file with no tree, a path means its dotted name."""

    def __init__(self, catalog: Catalog, skips_damage: bool) -> None:
        """With `skips_damage`, metadata that cannot be parsed is ignored, so that tensors load."""
        self._catalog, self._skips_damage = catalog, skips_damage
        head = [catalog.head] if catalog.head else []
        self._files = list(dict.fromkeys(head + catalog.shards))
        self._sorted_entries: dict[Path, tuple[list[str], dict[str, Any]]] = {}
        self._module_metadata: dict[Path, dict[str, Any] | None] = {}

    @cached_property
    def trees(self) -> list[Tree]:
        """The tree of each file that has one."""
        return [tree for tree in map(self.tree_of, self._files) if tree]

    @property
    def nested_trees(self) -> list[Tree]:
        """Those trees that are more than a dict of tensors by their names."""
        return [
            tree
            for tree in self.trees
            if not isinstance(tree.top, dict)
            or any(name_in(node) != key or key is None for key, node in paced(tree.top.items()))
        ]

    def tree_of(self, file: Shard) -> Tree | None:
        header = file.header
        if header.tree or not _text_of(file, state.TREE_KEY):
            return header.tree
        with self._parsing(file):
            return state.tree_of(header.metadata, header.shard_index or file.tensors.row_of)
        return None

    def origin_of(self, name: str) -> Origin | None:
        return next((tree.origins[name] for tree in self.trees if name in tree.origins), None)

    def shape_of(self, node: Any) -> tuple[int, ...] | None:
        """Return the shape of the tensor for which a node stands, if it stands for one."""
        name, tensors = name_in(node), self._catalog.tensors
        return tensors[name].shape if name is not None and name in tensors else None

    def at(self, path: Path) -> Any:
        """Return the node that was saved at a path, or `NOTHING`."""
        name = state.name_of(path)
        for spelling in (path, (name,)) if path else (path,):
            for tree in self.trees:
                if (node := tree.at(spelling)) is not NOTHING:
                    return node
        return placeholder(name) if name in self._catalog.tensors else NOTHING

    def entries(self, parent: Path, prefix: str = "") -> dict[str, Any]:
        """Return the nodes of the state dict at a path, whose keys have a prefix, without that."""
        if parent not in self._sorted_entries:
            keys = list(nodes := self._all_entries(parent))
            sort_paced(keys)
            self._sorted_entries[parent] = keys, nodes
        keys, nodes = self._sorted_entries[parent]
        found = {}
        for index in paced(range(bisect.bisect_left(keys, prefix), len(keys))):
            if not (key := keys[index]).startswith(prefix):
                break
            found[key.removeprefix(prefix)] = nodes[key]
        return found

    def dicts_at(self, path: Path) -> list[dict[Any, Any]]:
        """Return the dict that each tree has at a path. Shards have one each."""
        return [node for tree in self.trees if isinstance(node := tree.at(path), dict)]

    def module_metadata_at(self, path: Path) -> dict[str, Any] | None:
        """Return the `_metadata` of the state dict at a path, if it was saved with any."""
        if not path:
            return self.top_module_metadata
        if path not in self._module_metadata:
            found = [getattr(each, "_metadata", None) for each in self.dicts_at(path)]
            self._module_metadata[path] = _joined(found)
        return self._module_metadata[path]

    @cached_property
    def top_module_metadata(self) -> dict[str, Any] | None:
        """The joined `_metadata` of the state dicts that the files hold at their top."""
        found = []
        for file in self._files:
            if tree := file.header.tree:
                found.append(getattr(tree.top, "_metadata", None))
            elif text := _text_of(file, state.MODULES_KEY):
                with self._parsing(file):
                    found.append(state.module_metadata(text).get(state.TOP))
        return _joined(found)

    def _all_entries(self, parent: Path) -> dict[str, Any]:
        dicts = self.dicts_at(parent)
        nodes = {key: node for each in dicts for key, node in paced(each.items())}
        if dicts and parent:
            return {key: node for key, node in paced(nodes.items()) if isinstance(key, str)}
        if not dicts or (len(self._files) > 1 and len(dicts) < len(self._catalog.shards)):
            nodes |= {name: placeholder(name) for name in paced(self._catalog.tensors.names)}
        prefix = f"{state.name_of(parent)}." if parent else ""
        return {
            key.removeprefix(prefix): node
            for key, node in paced(nodes.items())
            if isinstance(key, str) and key.startswith(prefix)
        }

    @contextlib.contextmanager
    def _parsing(self, file: Shard) -> Iterator[None]:
        try:
            with naming(file.source.text):
                yield
        except FormatError:
            if not self._skips_damage:
                raise


def _text_of(file: Shard, key: str) -> str | None:
    value = file.header.metadata.get(key)
    return value if isinstance(value, str) else None


def _joined(metadata: list[Any]) -> dict[str, Any] | None:
    present = [each for each in metadata if isinstance(each, dict)]
    pairs = (pair for each in present for pair in paced(each.items()))
    return collections.OrderedDict(pairs) if present else None
