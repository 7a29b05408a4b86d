"""A stand-in for a GPU array, which knows when it is used too soon."""

from collections.abc import Iterator
from typing import Any, NoReturn, Self, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpuio.device import register_adapter
from gpuio.testing._borrow_checker import BorrowTable, Run, check_every_request

UNWRITTEN = 0xA5


@final
class FakeGpuBuffer:
    """Host memory behind the part of CuPy's interface that IO code uses.

    Any context takes it, whether real or simulated. Like GPU memory it starts with meaningless
    bytes, can be indexed, and comes to the host only by `get`.

    From a call until its request is done, the request has borrowed its bytes, and a conflicting use
    of them raises `BufferInUseError`. The array's other bytes stay free.

    - While a read has them, they cannot be looked at, changed or given to another request.
    - While a write has them, they cannot be changed or read into.
    - After a `StalledError`, they stay borrowed for ever.

    Args:
        shape: An integer, or a tuple of them.
        dtype: A dtype of NumPy's.

    Example:
        ```python
        from gpuio.testing import FakeGpuBuffer

        buffer = FakeGpuBuffer(4)
        await ctx.read("data.bin", buffer)
        assert buffer.get().tolist() == [0, 1, 2, 3]
        ```
    """

    __slots__ = ("__weakref__", "_array", "_borrows")

    def __init__(self, shape: int | tuple[int, ...], dtype: DTypeLike = np.uint8) -> None:
        if np.dtype(dtype).hasobject:
            raise ValueError("a GPU buffer cannot hold Python objects")
        self._array: NDArray[Any] = np.empty(shape, dtype)
        self._array.reshape(-1).view(np.uint8).fill(UNWRITTEN)
        self._borrows = BorrowTable(self._array)
        check_every_request()

    @classmethod
    def of(cls, data: Any) -> Self:
        """Return a buffer that holds a copy of an array, or of bytes."""
        array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else np.asarray(data)
        buffer = cls(array.shape, array.dtype)
        buffer._array[...] = array
        return buffer

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._array.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of its elements."""
        return self._array.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._array.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._array.size

    @property
    def nbytes(self) -> int:
        """The size of all the elements in bytes."""
        return self._array.nbytes

    def get(self) -> NDArray[Any]:
        """Return a copy on the host, as a NumPy array."""
        __tracebackhide__ = True
        self._check(..., changes=False)
        return self._array.copy()

    def set(self, values: Any) -> None:
        """Overwrite every element with an array of values, or with one value."""
        __tracebackhide__ = True
        self[...] = values

    fill = set
    """Another name for `set`."""

    def copy(self) -> Self:
        """Return a new buffer with the same values."""
        __tracebackhide__ = True
        return self.of(self.get())

    def reshape(self, *shape: Any) -> Self:
        """Return a view with this shape, or a copy if no view can have it."""
        __tracebackhide__ = True
        return self._view_or_copy(self._array.reshape(*shape), ...)

    def view(self, dtype: DTypeLike) -> Self:
        """Return a view of the same bytes with another dtype."""
        return self._view_or_copy(self._array.view(dtype), ...)

    def __getitem__(self, key: Any) -> Self:
        """Return a view, even of one element, unless the key holds an array, as CuPy does."""
        __tracebackhide__ = True
        key = _on_host(key)
        return self._view_or_copy(self._array[key], key)

    def __setitem__(self, key: Any, values: Any) -> None:
        __tracebackhide__ = True
        key = _on_host(key)
        values = values.get() if isinstance(values, FakeGpuBuffer) else values
        self._check(key, changes=True)
        self._array[key] = values

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a GPU buffer's values are not on the host: use .get()")

    __eq__ = __ne__ = __bool__ = __array__
    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return FakeGpuBuffer.of, (self.get(),)

    def __repr__(self) -> str:
        return f"FakeGpuBuffer({self.shape}, {self.dtype})"

    def _view_or_copy(self, array: NDArray[Any], key: Any) -> Self:
        __tracebackhide__ = True
        if not self._borrows.start <= array.ctypes.data < self._borrows.end:
            self._check(key, changes=False)
            return self.of(array)
        view = object.__new__(FakeGpuBuffer)
        view._array, view._borrows = array, self._borrows
        return view

    def _check(self, key: Any, changes: bool) -> None:
        __tracebackhide__ = True
        if not self._borrows.is_blank():
            self._borrows.check(_runs(self._array, key), changes, "written" if changes else "read")


def _on_host(key: Any) -> tuple[Any, ...]:
    """Return the key on the host, with an Ellipsis, which makes NumPy always give a view."""
    parts = key if isinstance(key, tuple) else (key,)
    parts = tuple(part.get() if isinstance(part, FakeGpuBuffer) else part for part in parts)
    return parts if any(part is ... for part in parts) else (*parts, ...)


def _runs(array: NDArray[Any], key: Any) -> list[Run]:
    """Return the ranges of memory that `array[key]` stands for."""
    chosen = array[key]
    if not chosen.size:
        return []
    if chosen.flags.c_contiguous and np.may_share_memory(chosen, array):
        return [(chosen.ctypes.data, chosen.ctypes.data + chosen.nbytes)]
    addresses = np.full(chosen.shape, array.ctypes.data, np.int64)
    indices: tuple[NDArray[np.intp], ...] = np.indices(array.shape, sparse=True)
    for index, stride in zip(indices, array.strides, strict=True):
        addresses += np.broadcast_to(index * stride, array.shape)[key]
    starts = np.sort(addresses, axis=None)
    ends = starts + array.itemsize
    apart = starts[1:] > ends[:-1]
    firsts, lasts = starts[np.append(True, apart)], ends[np.append(apart, True)]
    return list(zip(firsts.tolist(), lasts.tolist(), strict=True))


register_adapter(FakeGpuBuffer, lambda buffer: (buffer._array, buffer._borrows))
