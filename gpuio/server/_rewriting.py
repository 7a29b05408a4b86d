"""Lets a server's handle replace the contents of a region, for a client that saves to it."""

from gpuio.transports import Capability, File, Mode, Soon, Source, Stat, Transport


class RewritingTransport(Transport):
    """Wraps a transport of fixed-size objects. A replacement rewrites the first `size` bytes."""

    capabilities = frozenset({Capability.GPU, Capability.REPLACE})

    def __init__(self, inner: Transport, size: int) -> None:
        super().__init__(inner.host)
        self._inner, self._size = inner, size

    def locate(self, source: Source) -> Soon[str]:
        return self._inner.locate(source)

    def open(self, target: str, source: Source, mode: Mode, size: int) -> Soon[File]:
        return self._inner.open(target, source, Mode.REWRITE, self._size)

    def stat(self, target: str, source: Source) -> Soon[Stat]:
        return self._inner.stat(target, source)
