"""A load decides by paths, and then by names, which tensor belongs in each array of `into`.

A tensor's name is its path in the state, joined with dots, so `{"a.b": x}` and `{"a": {"b": y}}`
would have the same one. A file tells them apart with a suffix such as `~1`, which depends on the
order in which they were saved. `names`, `slices` and `ready` use the file's names.

An array of `into` gets the tensor that was saved at the same path, in whatever order the keys are.
Failing that, it gets the tensor of its dotted name, unless several paths could have that name.
"""

import collections
import itertools
from collections.abc import Container, Iterator, Mapping
from typing import Any

from gpuio._runtime.gil import clear_paced, paced
from gpuio.formats.trees import Path, Tree


def names_in_file(
    dotted: list[str], paths: Mapping[int, Path], present: Container[str], trees: list[Tree]
) -> list[str]:
    """Return a different name for each leaf, which is among `present` if the file has the leaf.

    `dotted` has each leaf's path joined with dots, and `paths` those that are more than that.
    """
    names: list[Any] = [None] * len(dotted)
    taken: set[str] = set()

    def assign(leaf: int, name: str | None) -> None:
        if name is not None and name not in taken:
            names[leaf] = name
            taken.add(name)

    def unnamed() -> Iterator[int]:
        return (leaf for leaf, name in enumerate(paced(names)) if name is None)

    # First, a leaf gets the tensor that was saved at the same path.
    for tree in trees:
        for leaf in unnamed():
            assign(leaf, tree.name_at(paths.get(leaf) or (dotted[leaf],)))
    if not paths and any(dotted[leaf] in taken for leaf in unnamed()):
        # A key such as "a.b~1" is no path of the file, so `into` uses the file's own names.
        clear_paced(taken)
        return dotted

    # Then a key at the top of `into` gets the tensor of that name.
    for leaf in unnamed():
        if leaf not in paths:
            assign(leaf, dotted[leaf])

    # Then a nested leaf gets its dotted name, unless that could mean several things.
    leaves_named = collections.Counter(dotted[leaf] for leaf in unnamed())
    for leaf in unnamed():
        name = dotted[leaf]
        is_ambiguous_in_file = bool(trees) and f"{name}~1" in present
        if name not in present or (leaves_named[name] == 1 and not is_ambiguous_in_file):
            assign(leaf, name)

    # The rest get names that the file lacks, and so they count as missing.
    for leaf in unnamed():
        suffixed = (f"{dotted[leaf]}~{number}" for number in itertools.count(1))
        assign(leaf, next(n for n in suffixed if n not in present and n not in taken))
    clear_paced(taken)
    return names
