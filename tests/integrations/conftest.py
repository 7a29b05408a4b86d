"""The fixture `store`: a folder on each transport."""

import contextlib
import dataclasses

import pytest

import gpuio
from gpuio.testing import Simulator
from tests.transports.objects.conftest import (  # noqa: F401
    hub,
    no_cloud,
    plain_network,
    proxy,
    quick_retries,
    s3_server,
)
from tests.transports.objects.servers import Bucket

WRITABLE = ["nvme", "mem", "rdma", "simulator", "s3"]
READ_ONLY = ["http", "hf"]


@dataclasses.dataclass
class Store:
    uri: str
    ctx: gpuio.Context
    upload: object = None
    """Takes the files' contents by name, if gpuio cannot write them."""

    def publish(self, folder):
        """Copy the files of a local folder to the store, and return its URI."""
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        if self.upload:
            self.upload(files)
        else:
            for name, content in files.items():
                self.ctx.write(gpuio.join(self.uri, name), content)
        return self.uri


@pytest.fixture(params=WRITABLE + READ_ONLY)
def store(request, tmp_path):
    get, options, upload = request.getfixturevalue, {}, None
    (folder := tmp_path / "a store").mkdir()
    with contextlib.ExitStack() as stack:
        match request.param:
            case "nvme":
                uri = f"nvme://{tmp_path}/a%20store"
            case "mem":
                get("shm")
                uri = "mem://localhost/"
            case "rdma":
                uri = f"{get('remote')}/{folder.name}"
            case "simulator":
                stack.enter_context(Simulator())
                uri = "s3://simulated/model"
            case "s3":
                get("no_cloud")
                bucket = Bucket(get("s3_server"))
                uri, options = bucket.uri("model"), bucket.options
            case "http":
                server = get("proxy")
                uri = f"{server.url}/model"

                def upload(files):
                    for name, content in files.items():
                        server.put(f"/model/{name}", content)
            case "hf":
                uri = "hf://org/model"

                def upload(files):
                    get("hub").push("org/model", files)

        yield Store(uri, stack.enter_context(gpuio.Context(**options)), upload)
