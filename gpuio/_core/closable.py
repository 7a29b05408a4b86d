"""The `with` and `async with` of the objects that a context opens, such as handles and arrays."""

import abc
from collections.abc import Generator
from typing import Any, Self

from gpuio._core.interface import Outcome


class Closable(abc.ABC):
    """A handle or an array, which is entered as its context was: by `with` or by `async with`.

    In an async context it can be awaited instead, which waits until it is open.
    """

    _opening: Outcome
    """In an async context, the request that opens it."""

    def close(self) -> None:
        """Close it, in a blocking context, as the end of its `with` block would.

        This waits for its requests. Ctrl-C cancels them, and is raised once they have stopped.

        Raises:
            TypeError: Its context is async.
            Exception: The first failure of its requests that nobody has retrieved, or that of the
                final sync or commit.
        """
        self._check_kind(blocking=True)
        self._close(abandon=False)

    async def aclose(self) -> None:
        """Close it, in an async context, as the end of its `async with` block would.

        This waits for its requests. If it is cancelled, it cancels them and waits for them to stop.

        Raises:
            TypeError: Its context is blocking.
            Exception: The first failure of its requests that nobody has retrieved, or that of the
                final sync or commit.
        """
        await self.__aexit__(None)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._check_kind(blocking=False)
        try:
            await self._opening
        except BaseException:
            self._close(abandon=True)
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._check_kind(blocking=False)
        if closing := self._close(abandon=kind is not None):
            await closing

    def __enter__(self) -> Self:
        self._check_kind(blocking=True)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(abandon=kind is not None)

    @abc.abstractmethod
    def _check_kind(self, blocking: bool) -> None:
        """Raise TypeError if its context is of the other kind."""

    @abc.abstractmethod
    def _close(self, abandon: bool) -> Outcome:
        """Close its `Resource`, and return what that returns."""
