"""What a pipeline may know of an array, beyond the array's public methods."""

from collections.abc import Callable
from typing import Any

from gpuio._core import Core, PipelineOptions, Request
from gpuio.arrays._array import Array
from gpuio.arrays._array_file import Generation
from gpuio.device._placement import Placement


class ArrayAccess:
    def __init__(self, array: Array) -> None:
        self._array = array
        self.placement: Placement = array._home
        """The device and the framework of the array's results."""
        self.source_text: str = array._own.source.text
        """The array's source, as the application gave it."""

    @property
    def core(self) -> Core:
        """The core of the array's context. This raises ClosedError unless the array is open."""
        return self._array._open_backing().core

    @property
    def generation(self) -> Generation | None:
        """A value that stays equal until another writer is seen to have changed the array."""
        return self._array._own.generation

    def check_for_changes(self, options: PipelineOptions) -> Request[None] | None:
        """Bring `generation` up to date. Return a request if that has to wait, or else None."""
        request: Request[Any] | None = self._array._check(options)
        return request

    def lock_free_check(self, generation: Generation | None) -> Callable[[], bool] | None:
        """Return a function that returns True only while the array still has this generation."""
        backing = self._array._own
        with backing.core.lock:
            check = backing.lock_free_check()
            return check if generation and generation == backing.generation else None


def access_to(array: Array) -> ArrayAccess:
    return ArrayAccess(array)
