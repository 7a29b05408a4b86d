"""Regions that are open for writing: in place, or with bytes that take effect only on `commit`."""

from collections.abc import Callable

from gpuio.transports import Soon, Source
from gpuio.transports.memory._file import RegionFile
from gpuio.transports.memory._region import Region
from gpuio.transports.memory._region_table import RegionDraft, regions
from gpuio.transports.memory._workers import MemoryWorkers


class WritableRegionFile(RegionFile):
    """A region that is written in place. It knows its name, by which saves are ordered."""

    def __init__(self, workers: MemoryWorkers, source: Source, region: Region, name: str) -> None:
        super().__init__(workers, source, region)
        self._name = name

    def name_identity(self) -> bytes:
        return regions.name_identity(self._name, self.region)


class DraftRegionFile(WritableRegionFile):
    """A draft that is being written. It takes the name on `commit`, and vanishes otherwise."""

    def __init__(
        self,
        workers: MemoryWorkers,
        source: Source,
        draft: RegionDraft,
        name: str,
        publish: Callable[[RegionDraft], None],
    ) -> None:
        """`publish` is the blocking call that gives the draft the name."""
        super().__init__(workers, source, draft.region, name)
        self._draft: RegionDraft | None = draft
        self._publish = publish

    def backing_gpus(self) -> tuple[int, ...]:
        draft = self._draft  # It is read only once, since another thread may be closing the file.
        return (draft.copy_to or draft.region).backing_gpus if draft else ()

    def commit(self, durable: bool) -> Soon[None]:
        assert self._draft
        return self._workers.run(self._publish, self._draft)

    def close(self) -> None:
        if self._draft and self._draft.file:
            self._draft.file.close()
        self._draft = None
        super().close()
