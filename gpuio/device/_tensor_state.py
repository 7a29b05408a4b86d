"""Finds the bytes in which PyTorch keeps the layout of a tensor, for csrc/tensor_cache.h.

Those bytes are private to PyTorch, so nothing is read unless its release is in `KNOWN_RELEASES`.
Their offsets depend on the build too, and are found by changing a small tensor in each way that
matters. If any change does not show, no tensor is ever remembered.
"""

import ctypes
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

KNOWN_RELEASES = ("2.11.0", "2.13.0")
"""To add a release, run tests/device/test_tensor_cache.py with it, and check two things in the
headers of c10/core. All that decides a tensor's layout must be in `TensorImpl` itself, no later
than `key_set_`. All that decides where its memory is, and whether that may be written, must be in
`StorageImpl`, no later than the word after `size_bytes_`."""

WORD_BYTES = 8
SHAPE, STRIDES = (3, 2, 2, 2, 2), (1, 1, 1, 1, 1)
"""These have as many axes as a remembered tensor may. No change below alters the number of elements
or makes them dense, so no change shows merely by such a side effect."""


class StatePlace(NamedTuple):
    """Where the state of a tensor, or of a storage, is."""

    pointer_offset: int
    """The Python object has a pointer to its C++ object at this offset."""
    nbytes: int
    """The state is this many bytes at the start of that C++ object."""


class StatePlaces(NamedTuple):
    of_tensor: StatePlace
    of_storage: StatePlace
    storage_class: type
    """Only an object of exactly this class has a storage's state."""


def find_state(max_tensor_bytes: int, max_storage_bytes: int) -> StatePlaces | None:
    """Return where the states are, or None if that cannot be told."""
    try:
        return _find_state(sys.modules["torch"], max_tensor_bytes, max_storage_bytes)
    except Exception:  # This PyTorch is built differently, or a mode has replaced its operations.
        return None


def is_known_release(version: str) -> bool:
    """Return whether this is a build of a known release, such as "2.13.0+cu130".

    A nightly build, or one from a branch, has a version such as "2.13.0a0+git1234567".
    """
    return version.partition("+")[0] in KNOWN_RELEASES


def _find_state(torch: Any, max_tensor_bytes: int, max_storage_bytes: int) -> StatePlaces | None:
    if not is_known_release(torch.__version__):
        return None
    tensor = torch.empty(64, dtype=torch.int32, device="cpu").as_strided_(SHAPE, STRIDES)
    storage = tensor.untyped_storage()
    if type(tensor) is not torch.Tensor or type(storage) is not torch.UntypedStorage:
        return None

    def negate() -> None:
        torch._C._set_neg(tensor, not tensor.is_neg())

    # The flag of a lazy negation is in a tensor's last member, and a storage's size follows its
    # address. The word after that size has the storage's flags.
    of_tensor = StatePlace(_pointer_offset(tensor), _bytes_to(tensor, negate, max_tensor_bytes))
    size = storage.nbytes().to_bytes(WORD_BYTES, sys.byteorder)
    size_at = next(
        at
        for at in range(0, max_storage_bytes - WORD_BYTES, WORD_BYTES)
        if _word(storage, at) == size
    )
    of_storage = StatePlace(_pointer_offset(storage), size_at + 2 * WORD_BYTES)
    _expect(storage.data_ptr().to_bytes(WORD_BYTES, sys.byteorder) in _state(storage, of_storage))

    for change in (
        lambda: tensor.as_strided_(SHAPE, (1, 1, 1, 1, 2)),
        lambda: tensor.as_strided_(SHAPE, STRIDES, 1),
        lambda: tensor.as_strided_(SHAPE[::-1], STRIDES),
        lambda: setattr(tensor, "data", tensor.view(torch.float32)),
    ):
        before = _state(tensor.as_strided_(SHAPE, STRIDES, 0), of_tensor)
        change()
        _expect(_state(tensor, of_tensor) != before)

    # The cache reaches a storage by a weak reference. That is safe only if the Python object goes
    # on owning the C++ object while nothing but the tensor holds it.
    before, reference = _state(storage, of_storage), weakref.ref(storage)
    del storage
    _expect(_state(reference(), of_storage) == before)
    return StatePlaces(of_tensor, of_storage, torch.UntypedStorage)


def _pointer_offset(wrapper: Any) -> int:
    members = ctypes.string_at(id(wrapper), type(wrapper).__basicsize__)
    return members.index(wrapper._cdata.to_bytes(WORD_BYTES, sys.byteorder))


def _bytes_to(wrapper: Any, toggle: Callable[[], None], limit: int) -> int:
    """Return the end of the first word that `toggle` changes, and read nothing beyond that word."""
    for at in range(0, limit, WORD_BYTES):
        before = _word(wrapper, at)
        toggle()
        is_changed = _word(wrapper, at) != before
        toggle()
        if is_changed:
            return at + WORD_BYTES
    raise LookupError("no word has changed")


def _word(wrapper: Any, at: int) -> bytes:
    return ctypes.string_at(wrapper._cdata + at, WORD_BYTES)


def _state(wrapper: Any, place: StatePlace) -> bytes:
    return ctypes.string_at(wrapper._cdata, place.nbytes)


def _expect(condition: bool) -> None:
    if not condition:
        raise LookupError("the state does not show a change")
