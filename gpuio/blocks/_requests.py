"""The requests of a put and of a get, and the operations behind them."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuio._base.priority import Priority
from gpuio._core import Core, Operation, PartFuture, PartTable, Request, request_classes_for
from gpuio._runtime.signals import DeferSignals

CAPTURED = "captured"
"""The name of a put's only part. Those of a get are the numbers of the layers, as text."""


class _BlockRequest(Request[int]):
    _operation: "BlockOp"

    def _part(self, name: str) -> PartFuture[Any]:
        op = self._operation
        if op.core.is_inherited:
            raise RuntimeError("this request was made before the fork, and is the parent's")
        with DeferSignals(), op.core.lock:
            return op.parts.new_future(name, self, op.error)

    def _deliver(self) -> None:
        op = self._operation
        super()._deliver()
        op.parts.end(self, op.error)


class Putting(_BlockRequest):
    """The `Request` of `BlockStore.put`. Its result is how many new blocks were stored."""

    @property
    def captured(self) -> PartFuture[None]:
        """A future that is done once the put's rows may change again.

        Await it, or in a blocking context call its `result()`. It raises the put's failure if that
        comes first. Cancelling the future does not cancel the put.

        Raises:
            RuntimeError: The request was made before this process was forked.
        """
        return self._part(CAPTURED)


class Getting(_BlockRequest):
    """The `Request` of `BlockStore.get`. Its result is how many blocks were restored."""

    _operation: "GetOp"

    @property
    def restored(self) -> list[bool]:
        """For each key, whether its block was restored. All are false until the get succeeds."""
        restored: list[bool] = self._operation.restored.tolist()
        return restored

    def layer(self, number: int) -> PartFuture[int]:
        """Return a future that is done once a layer, and those before it, may be used.

        Without `by_layer`, that is when the whole get is done. With it, small layers are read in
        groups, and so are done together.

        Args:
            number: The layer's place in the store's list, from 0.

        Returns:
            A future for how many blocks are verified in those layers. A later layer may have fewer,
            if a block proves to be damaged or the deadline passes. Await it, or in a blocking
            context call its `result()`. Cancelling it does not cancel the get.

        Raises:
            IndexError: The store has no such layer.
            RuntimeError: The request was made before this process was forked.

        Example:
            ```python
            layers = [np.zeros((8, 1024), np.float16) for _ in range(2)]
            async with ctx.block_store({"kv": "64MiB"}, layers, namespace="model") as store:
                await store.put([1, 2], [5, 6])
                getting = store.get([1, 2], [0, 1], by_layer=True)
                for number in range(len(layers)):
                    assert await getting.layer(number) == 2
            ```
        """
        op = self._operation
        if not 0 <= (number := operator.index(number)) < op.layer_count:
            raise IndexError(f"{op.source}: there is no layer {number} among {op.layer_count}")
        return self._part(str(number))


class BlockOp(Operation):
    """A put or a get. It moves no bytes itself: its children do."""

    def __init__(self, core: Core, verb: str, source: str, options: Mapping[str, Any]) -> None:
        super().__init__(core, verb, source, **options)
        self.parts = PartTable(core, source)


class PutOp(BlockOp):
    """While a get waits for one of its blocks, a put has that get's class."""

    request_classes = request_classes_for(Putting)

    def __init__(self, core: Core, source: str, options: Mapping[str, Any]) -> None:
        super().__init__(core, "put", source, options)
        self.own_priority = self.priority
        self.waiter_count = 0

    def promote(self, priority: Priority) -> None:
        self.own_priority = min(self.own_priority, priority)
        super().promote(priority)

    def lend_priority(self, priority: Priority) -> None:
        """Raise its class until nobody waits for it."""
        super().promote(priority)

    def reset_priority(self) -> None:
        if not self.waiter_count:
            self.priority = self.own_priority


class GetOp(BlockOp):
    request_classes = request_classes_for(Getting)

    restored: NDArray[np.bool_]
    layer_count: int
