"""Runs gpuio's conformance suite on the transport."""

import io
import tarfile
from urllib.parse import quote, unquote

import pytest

from gpuio.testing.conformance import TransportConformance


class TestTar(TransportConformance):
    @pytest.fixture
    def folder(self, tmp_path):
        return f"tar://{quote(str(tmp_path))}/shard.tar/"

    async def put(self, ctx, source, data):
        """Add a member to the archive, since the transport cannot write one."""
        path, _, name = unquote(source.removeprefix("tar://")).partition(".tar/")
        member = tarfile.TarInfo(name)
        member.size = len(data)
        with tarfile.open(f"{path}.tar", "a") as archive:
            archive.addfile(member, io.BytesIO(data))
