"""Regions that are open for writing, and those whose bytes take effect only on `commit`."""

from collections.abc import Callable

from gpuio.transports import Soon, Source
from gpuio.transports.memory._file import RegionFile, Workers
from gpuio.transports.memory._region import Region
from gpuio.transports.memory._region_table import Draft, regions


class WritableRegionFile(RegionFile):
    def __init__(self, workers: Workers, source: Source, region: Region, name: str) -> None:
        super().__init__(workers, source, region)
        self._name = name

    def name_identity(self) -> bytes:
        return regions.name_identity(self._name, self.region)


class RegionReplacement(WritableRegionFile):
    def __init__(
        self,
        workers: Workers,
        source: Source,
        draft: Draft,
        name: str,
        publish: Callable[[Draft], Soon[None]],
    ) -> None:
        """`publish` makes the draft's bytes those of the name."""
        super().__init__(workers, source, draft.region, name)
        self._draft: Draft | None = draft
        self._publish = publish

    def backing_gpus(self) -> tuple[int, ...]:
        draft = self._draft  # which another thread may be closing
        return (draft.copy_to or draft.region).users if draft else ()

    def commit(self, durable: bool) -> Soon[None]:
        assert self._draft
        return self._publish(self._draft)

    def close(self) -> None:
        if self._draft and self._draft.file:
            self._draft.file.close()
        self._draft = None
        super().close()
