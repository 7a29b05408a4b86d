"""The requests of a load and of a save, and the operations behind them."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from gpuio._core import (
    Core,
    PartFuture,
    PartTable,
    Progress,
    Protection,
    Request,
    UnretrievedErrors,
    protection,
    request_classes_for,
)
from gpuio._runtime.signals import DeferSignals
from gpuio.checkpoints._composite_op import CompositeOp
from gpuio.checkpoints._errors import MissingTensorError
from gpuio.checkpoints._loop_turns import LoopTurns

T = TypeVar("T")

_CAPTURED = "captured"
"""The name of a save's only part."""

_just_failed: set[int] = set()
"""The ids of the async saves that have failed, but whose waiters the loop has yet to wake."""


class _CompositeRequest(Request[T]):
    """A request that reports its progress, and has parts that can be waited for."""

    _operation: "LoadOp | SaveOp"

    def _part(self, name: str) -> PartFuture[Any]:
        op = self._operation
        if op.core.is_inherited:
            raise RuntimeError("this request was made before the fork, and is the parent's")
        with DeferSignals(), op.core.lock:
            return op.parts.new_future(name, self, op.error)

    def _deliver(self) -> None:
        op = self._operation
        if op.status == "done":
            op.progress.report(op.nbytes, op.nbytes)
        op.progress.close()
        super()._deliver()
        op.parts.end(self, op.error)


class Loading(_CompositeRequest[Any]):
    """The `Request` of `Context.load`. Its result is the tensors, or `into` if that was given.

    It can also give single tensors before the rest have arrived: see `ready`. Tensors are read in
    the order of `into` or `names`, file by file. In a blocking context, pass `wait=False` to get
    this request.

    After a cancel or a failure, nothing touches the arrays of `into` any more, but their content
    is unspecified. Wrong names, shapes and dtypes are raised before any array changes.
    """

    _operation: "LoadOp"

    @property
    def missing(self) -> list[str]:
        """The names that were asked for and that the file lacks.

        The list is empty until the headers are read. With `strict=True`, any such name is an error.
        """
        return list(self._operation.missing)

    @property
    def unexpected(self) -> list[str]:
        """The names in the file that `into` lacks.

        The list is empty until the headers are read, and stays so for a load with `names`.
        """
        return list(self._operation.unexpected)

    def ready(self, name: str) -> PartFuture[Any]:
        """Return a future for one tensor, which may be used while the others are still loading.

        The tensor is read next, after those that are already in flight. Cancelling the future
        does not cancel the load. Cancelling the load cancels the future.

        Args:
            name: The tensor's name in the file. That of a .npy file's array is "arr_0".

        Returns:
            A future whose result is the tensor. Await it, or in a blocking context call its
            `result()`. It raises KeyError if the load has no tensor of that name, and the load's
            own failure if that comes first. That failure then counts as retrieved, so leaving the
            context does not raise it again.

        Raises:
            RuntimeError: The request was made before this process was forked.

        Example:
            ```python
            loading = ctx.load("model.safetensors", framework="numpy")
            bias = await loading.ready("bias")
            assert (await loading)["bias"] is bias
            ```
        """
        return self._part(name)


class Saving(_CompositeRequest[int]):
    """The `Request` of `Context.save`. Its result is the file's size, once that is durable.

    The tensors must not change until `captured` is done. From then on the save is protected:
    cancelling a task that awaits it, a first Ctrl-C and leaving the context all wait for it. Its
    own `cancel()` and its deadline still stop it.

    The tensors are copied to host memory after the work on the caller's current streams. The
    context's `capture_bytes` limits that memory for all its saves together, by default to a quarter
    of what the process may use. What does not fit is written straight from the tensors, and
    `captured` then waits for the disk. A save that is queued behind others is still captured.

    A large state's header is made after the call, and only then counts in `nbytes`.

    A cancel or a failure leaves the old checkpoint as it was, unless the save was allowed to
    `overwrite` it. A cancel that comes too late may leave the new one, whole.
    """

    @property
    def captured(self) -> PartFuture[None]:
        """A future that is done once the tensors may change again.

        Await it, or in a blocking context call its `result()`. It raises the save's failure if
        that comes first, which then counts as retrieved. Cancelling the future does not cancel the
        save.

        Raises:
            RuntimeError: The request was made before this process was forked.

        Example:
            ```python
            weights = np.zeros(1000)
            saving = ctx.save("weights.npy", weights)
            await saving.captured
            weights += 1
            await saving
            assert not np.load("weights.npy").any()
            ```
        """
        return self._part(_CAPTURED)

    def _deliver(self) -> None:
        op = self._operation
        protection.release(op)
        if op.error and isinstance(self, asyncio.Future):
            _just_failed.add(op.id)
            super()._deliver()
            self.get_loop().call_soon(_just_failed.discard, op.id)
        else:
            super()._deliver()


class _TensorParts(PartTable):
    def _no_such_part(self, name: str) -> Exception:
        return MissingTensorError(f"{self._source}: {name!r} is not among the tensors being loaded")


class LoadOp(CompositeOp):
    """The operation of a load. Its parts are the tensors, by name."""

    request_classes = request_classes_for(Loading)
    missing: Sequence[str] = ()
    unexpected: Sequence[str] = ()

    def __init__(
        self, core: Core, source: str, progress: Progress, options: Mapping[str, Any]
    ) -> None:
        super().__init__(core, "load", source, progress, options)
        self.parts = _TensorParts(core, source)


class SaveOp(CompositeOp):
    """The operation of a save."""

    request_classes = request_classes_for(Saving)
    captures = True
    """Whether it may copy the tensors to host memory before it writes them."""

    def __init__(
        self, core: Core, source: str, progress: Progress, options: Mapping[str, Any]
    ) -> None:
        super().__init__(core, "save", source, progress, options)
        self.parts = PartTable(core, source)
        self.protection = Protection()
        self.turns = LoopTurns(core)

    @property
    def unretrieved(self) -> UnretrievedErrors:
        return self.core.unretrieved_saves

    def raise_earlier_failure(self) -> None:
        """Raise the failure of one of the context's earlier saves, if nobody has retrieved it."""

        def could_be_retrieved(request: Any) -> bool:
            return bool(request.done() and request.id not in _just_failed)

        with self.core.lock:
            failure = self.unretrieved.take(among=could_be_retrieved)
        if failure:
            failure.add_note(
                "An earlier save failed, and nobody has seen that. "
                f"The save to {self.source} was not begun: call it again."
            )
            try:
                raise failure
            finally:
                del failure  # Its traceback would be in a cycle with the caller's tensors.

    def mark_captured(self) -> None:
        """Tell the application that its tensors may change, and protect the save from now on."""
        if self.is_complete:
            return
        if not self.stop_reason:
            protection.protect(self)
        self.parts.set_result(_CAPTURED, None)
