"""A file that is other files end to end, as the data file of a distributed checkpoint is."""

from collections.abc import Iterable
from typing import Any


class Concatenation:
    """What `Context.save` takes to write several files end to end, as one.

    Bytes are written as they are, and each tensor as `torch.save` would write it alone. There may
    be zeros between two items. To load a tensor again, give `Context.load` its `FileRange`.

    Such a file has no commit marker, so a save in place that fails may leave some items loadable.

    Args:
        items: Tensors of any framework, and `bytes`, `bytearray` or `memoryview` objects.

    Attributes:
        ranges: The offset and the size of each item in the file, once a save has succeeded.

    Example:
        ```python
        file = gpuio.Concatenation([b"any header", np.arange(6).reshape(2, 3)])
        await ctx.save("items.bin", file)
        table = gpuio.FileRange("items.bin", *file.ranges[1])
        found = await ctx.load({"table": table}, slices={"table": np.s_[:, 1]}, framework="numpy")
        assert found["table"].tolist() == [1, 4]
        ```
    """

    ranges: list[tuple[int, int]]

    def __init__(self, items: Iterable[Any]) -> None:
        self._items, self.ranges = list(items), []
