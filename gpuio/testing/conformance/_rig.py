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

Bytes = NDArray[np.uint8]


class Subject:
    @pytest.fixture
    def folder(self) -> str:
        """The URI of an empty folder on the transport. It may have options."""
        raise NotImplementedError("give the test class a fixture `folder`")

    @pytest.fixture
    def options(self) -> dict[str, Any]:
        """The context's."""
        return {}

    async def put(self, ctx: gpuio.Context, source: str, data: bytes) -> None:
        """Make an object. A transport that cannot write must override this."""
        await ctx.write(source, data)

    def to_buffer(self, content: Bytes) -> Any:
        """A copy as a buffer that can be sliced. Override this and the next to test GPU memory."""
        return content.copy()

    def to_host(self, buffer: Any) -> Bytes:
        return np.array(buffer)

    @pytest_asyncio.fixture(loop_scope="function")
    async def rig(self, folder: str, options: dict[str, Any]) -> AsyncIterator["Rig"]:
        async with gpuio.Context(**options) as ctx:
            rig = Rig(self, ctx, folder)
            yield rig
        assert not rig.breaches


class Rig:
    def __init__(self, subject: Subject, ctx: gpuio.Context, folder: str) -> None:
        self.ctx = ctx
        self.folder = folder
        self.buffer = subject.to_buffer
        self.breaches: list[str] = []
        """Of the protocol."""
        self._subject = subject
        transport = ctx._registry.resolve(folder)[1]
        self.fixed_size = transport.fixed_size
        self._capabilities = transport.capabilities
        self._finished = ctx._dispatcher.finished
        ctx._dispatcher.finished = self._check_report  # type: ignore[method-assign]

    def can(self, *capabilities: Capability) -> bool:
        return self._capabilities.issuperset(capabilities)

    def need(self, *capabilities: Capability) -> None:
        for capability in capabilities:
            if not self.can(capability):
                pytest.skip(f"the transport does not declare {capability}")

    def uri(self, name: str) -> str:
        folder, mark, options = self.folder.partition("?")
        return f"{folder.removesuffix('/')}/{quote(name)}{mark}{options}"

    async def put(self, name: str, data: bytes | Bytes) -> str:
        await self._subject.put(self.ctx, self.uri(name), bytes(data))
        return self.uri(name)

    async def get(self, source: str) -> bytes:
        content = bytearray((await self.ctx.stat(source)).size)
        await self.ctx.read(source, content)
        return bytes(content)

    def blank(self, *shape: int) -> Any:
        return self.buffer(np.full(shape, BLANK, np.uint8))

    def host(self, buffer: Any) -> Bytes:
        return self._subject.to_host(buffer)

    async def expect(self, code: int, source: str, call: Callable[[], Awaitable[object]]) -> None:
        """The call must be taken, and its await must raise."""
        awaitable = call()
        with pytest.raises(OSError) as caught:
            await awaitable
        assert errno.errorcode.get(caught.value.errno or 0) == errno.errorcode[code]
        assert caught.value.filename == source

    def _check_report(
        self, piece: Slice, moved: int, at_end: bool, error: Exception | None
    ) -> None:
        job = getattr(piece, "job", None)  # one that is started at once has neither job nor lock
        if job and not self.ctx._dispatcher.lock._is_owned():  # type: ignore[attr-defined]
            self.breaches.append("Host.finished was called outside a callback of post or watch")
            self.ctx._dispatcher.post(lambda: self._finished(piece, moved, at_end, error))
        elif job and piece not in job.grants:
            self.breaches.append("Host.finished was called twice for one slice")
        else:
            if not 0 <= moved <= piece.end - piece.start:
                self.breaches.append(f"{moved} bytes were reported of {piece.end - piece.start}")
            self._finished(piece, moved, at_end, error)


@functools.lru_cache(4)
def noise(nbytes: int, seed: int = 0) -> Bytes:
    return np.frombuffer(random.Random(seed).randbytes(nbytes), np.uint8)


def assert_same(found: bytes | Bytes, expected: bytes | Bytes) -> None:
    """Unlike ==, this prints no megabytes."""
    __tracebackhide__ = True
    left, right = (np.frombuffer(bytes(each), np.uint8) for each in (found, expected))
    assert left.size == right.size
    if not np.array_equal(left, right):
        pytest.fail(f"the bytes differ, first at {np.argmax(left != right)} of {left.size}")
