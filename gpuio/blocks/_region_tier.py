"""A tier in a region of memory, here or on a server. Its index is only in this process."""

from gpuio._base.source import file_in, folder_of
from gpuio._core import Operation
from gpuio.blocks._tier import SingleFileTier
from gpuio.transports import Capability, Mode, Transfer


class RegionTier(SingleFileTier):
    """It uses the region that has its name, if there is one. Otherwise it makes one with no name.

    So stores that are given one name do not overwrite each other's blocks, and a process that is
    killed leaves no memory behind.
    """

    write_bytes = 512 << 20

    async def open(self, op: Operation) -> None:
        nbytes = self._slot_count * self.format.slot_bytes
        self._file_source = self.source
        try:
            self._file = await self._open_file(op, self.source, Mode.UPDATE)
        except FileNotFoundError:
            if Capability.REMOVE not in self.transport.capabilities:
                raise  # A client cannot make a server's region.
            await self._create(op, nbytes)
            self.has_zero_padding = True
        assert self._file
        if (size := (await op.wait_for(self._file.stat())).size) < nbytes:
            raise ValueError(f"{self.name} exists with {size} bytes, but the tier needs {nbytes}")
        if region := self._file.memory():
            self.address, self.keep = region.address, region.keep
        # This pins the region now, which takes seconds, and not during the first put.
        for gpu in self._settings.gpus:
            await op.wait_for(self._file.prepare(Transfer(False, gpu, None, 0)))
        await self._make_index(op)

    async def _create(self, op: Operation, nbytes: int) -> None:
        name = f"blocks-{self.core.runtime.random_bytes(8).hex()}"
        source = file_in(folder_of(self.source), name)
        creating = await self._open_file(op, source, Mode.PATCH, nbytes)
        try:
            self._file = await self._open_file(op, source, Mode.UPDATE)
        finally:
            await op.wait_for(creating.close(), shield=True)
            await op.wait_for(self.transport.remove(creating.target.name, source), shield=True)
