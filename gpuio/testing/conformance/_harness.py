"""What the conformance tests ask of a subclass, and what they share."""

import errno
import functools
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any
from urllib.parse import quote

import numpy as np
import pytest
import pytest_asyncio
from numpy.typing import NDArray

import gpuio
from gpuio.transports import Capability, Slice

KiB, MiB = 1 << 10, 1 << 20
BLANK = 0xEE
GUARD = b"What follows an object on a device must stay."

Bytes = NDArray[np.uint8]


class ConformanceFixtures:
    keeps_old_versions = True
    """Make this false if a handle's reads fail with ESTALE once its object is replaced or gone."""

    @pytest.fixture
    def folder(self) -> str:
        """Return the URI of an empty folder on the transport. It may have options."""
        raise NotImplementedError("give the test class a fixture `folder`")

    @pytest.fixture
    def devices(self) -> list[str]:
        """Override this if the transport's objects are whole devices, which no write can make.

        Return the URIs of two, of 34 MiB or more, that may be overwritten. `folder` is then the URI
        of one that does not exist.
        """
        return []

    @pytest.fixture
    def options(self) -> dict[str, Any]:
        """Return the options of the context that each test uses."""
        return {}

    async def put(self, ctx: gpuio.Context, source: str, data: bytes) -> None:
        """Make an object. A transport that cannot write must override this."""
        await ctx.write(source, data)

    def to_buffer(self, content: Bytes) -> Any:
        """Copy into a buffer that can be sliced. Override this and `to_host` to test GPU memory."""
        return content.copy()

    def to_host(self, buffer: Any) -> Bytes:
        """Copy a buffer from `to_buffer` into a NumPy array."""
        return np.array(buffer)

    @pytest_asyncio.fixture(loop_scope="function")
    async def harness(
        self, folder: str, devices: list[str], options: dict[str, Any]
    ) -> AsyncIterator["Harness"]:
        async with gpuio.Context(**options) as ctx:
            harness = (
                DeviceHarness(self, ctx, folder, devices) if devices else Harness(self, ctx, folder)
            )
            yield harness
        assert not harness.violations


class Harness:
    """One test's context, with shortcuts to make objects and buffers."""

    def __init__(self, fixtures: ConformanceFixtures, ctx: gpuio.Context, folder: str) -> None:
        self.ctx = ctx
        self.folder = folder
        self.buffer = fixtures.to_buffer
        self.violations: list[str] = []
        """The ways in which the transport has misused `Host.finished`."""
        self._fixtures = fixtures
        transport = ctx._dispatcher.resolve(folder)[1]
        self.fixed_size = transport.fixed_size
        self._capabilities = transport.capabilities
        self._finished = ctx._dispatcher.finished
        ctx._dispatcher.finished = self._check_report  # type: ignore[method-assign]

    def can(self, capability: Capability) -> bool:
        return capability in self._capabilities

    def need(self, capability: Capability) -> None:
        if not self.can(capability):
            pytest.skip(f"the transport does not declare {capability}")

    def uri(self, name: str) -> str:
        folder, mark, options = self.folder.partition("?")
        return f"{folder.removesuffix('/')}/{quote(name)}{mark}{options}"

    async def put(self, name: str, data: bytes | Bytes) -> str:
        await self._fixtures.put(self.ctx, self.uri(name), bytes(data))
        return self.uri(name)

    async def place(self, name: str, nbytes: int) -> str:
        """Return a source that can take a write of this size."""
        return self.uri(name)

    async def put_last(self, name: str, data: Bytes) -> tuple[str, int]:
        """Make an object that ends with the data. Return its source and the data's offset."""
        return await self.put(name, data), 0

    def holds(self, size: int, nbytes: int) -> bool:
        """Whether `size` is right for an object that was given `nbytes` bytes."""
        return size == nbytes

    async def get(self, source: str) -> bytes:
        content = bytearray((await self.ctx.stat(source)).size)
        await self.ctx.read(source, content)
        return bytes(content)

    def blank(self, *shape: int) -> Any:
        return self.buffer(np.full(shape, BLANK, np.uint8))

    def host(self, buffer: Any) -> Bytes:
        return self._fixtures.to_host(buffer)

    async def expect(self, code: int, source: str, call: Callable[[], Awaitable[object]]) -> None:
        """The call must be taken, and its await must raise."""
        awaitable = call()
        with pytest.raises(OSError) as caught:
            await awaitable
        assert errno.errorcode.get(caught.value.errno or 0) == errno.errorcode[code]
        assert caught.value.filename == source

    def _check_report(
        self, slice_: Slice, moved: int, at_end: bool, error: Exception | None
    ) -> None:
        if not self.ctx._dispatcher.lock._is_owned():  # type: ignore[attr-defined]
            self.violations.append("Host.finished was called outside a callback of post or watch")
            self.ctx._dispatcher.post(lambda: self._finished(slice_, moved, at_end, error))
        elif slice_ not in slice_.owner.slices:  # type: ignore[attr-defined]
            self.violations.append("Host.finished was called twice for one slice")
        else:
            if not 0 <= moved <= slice_.end - slice_.start:
                self.violations.append(
                    f"{moved} bytes were reported of {slice_.end - slice_.start}"
                )
            self._finished(slice_, moved, at_end, error)


class DeviceHarness(Harness):
    """The harness for whole devices. An object is the first bytes of a device."""

    def __init__(
        self, fixtures: ConformanceFixtures, ctx: gpuio.Context, folder: str, devices: list[str]
    ):
        super().__init__(fixtures, ctx, folder)
        self._unused = list(devices)
        self._named = {"missing": folder}
        self._lengths: dict[str, int] = {}

    def uri(self, name: str) -> str:
        if name not in self._named:
            self._named[name] = self._unused.pop()
        return self._named[name]

    async def put(self, name: str, data: bytes | Bytes) -> str:
        self._lengths[self.uri(name)] = len(bytes(data))
        return await super().put(name, bytes(data) + GUARD)

    async def place(self, name: str, nbytes: int) -> str:
        return await self.put(name, bytes(nbytes))

    async def put_last(self, name: str, data: Bytes) -> tuple[str, int]:
        start = (await self.ctx.stat(source := self.uri(name))).size - data.size
        await self.ctx.write(source, data, start)
        return source, start

    def holds(self, size: int, nbytes: int) -> bool:
        return size >= 34 * MiB

    async def get(self, source: str) -> bytes:
        await self.ctx.read(source, content := bytearray(self._lengths[source] + len(GUARD)))
        assert content[-len(GUARD) :] == GUARD
        return bytes(content[: -len(GUARD)])


@functools.lru_cache(4)
def noise(nbytes: int) -> Bytes:
    return np.frombuffer(random.Random(0).randbytes(nbytes), np.uint8)


def assert_same(found: bytes | Bytes, expected: bytes | Bytes) -> None:
    """Compare bytes. Unlike `assert a == b`, a failure does not print megabytes."""
    __tracebackhide__ = True
    left, right = (np.frombuffer(bytes(each), np.uint8) for each in (found, expected))
    assert left.size == right.size
    if not np.array_equal(left, right):
        pytest.fail(f"the bytes differ, first at {np.argmax(left != right)} of {left.size}")
