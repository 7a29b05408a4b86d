"""Aborting the uploads that a killed process has left."""

import functools

import pytest

import gpuio
from gpuio._api import core_of
from gpuio._core import Operation, io_ops
from tests.support import MiB, noise, until
from tests.transports.objects.google_front import uploads_page

pytestmark = pytest.mark.objects


def discard(ctx, folder, is_leftover):
    core = core_of(ctx)
    source, transport = core.resolve(folder)
    call = functools.partial(transport.discard_unfinished, folder=source, is_leftover=is_leftover)
    return core.launch(
        Operation(core, "remove", folder), io_ops.metadata_op, transport, source, call
    )


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
async def test_only_the_folder_s_leftovers_are_aborted(bucket):
    uploads, data = bucket.server.front.uploads, noise(17 * MiB)
    kept = ["run/keep", "run/below/a", "run-2/a"]
    for number, key in enumerate(["run/a", "run/a", "run/b +&%é", *kept]):
        uploads[f"{bucket.name}{number}"] = bucket.name, key, {}, {}

    def unfinished():
        return sorted(key for name, key, *_ in list(uploads.values()) if name == bucket.name)

    async with gpuio.Context(**bucket.options) as ctx, ctx.open(bucket.uri("run/x"), "w") as handle:
        await handle.write(data, 0)
        await until(lambda: "run/x" in unfinished())
        await discard(ctx, bucket.uri("run"), lambda name: name != "keep")
    assert unfinished() == sorted(kept)
    assert bucket.get("run/x") == data.tobytes()


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
async def test_an_abort_on_s3_leaves_the_object(bucket, proxy):
    where, client = {"Bucket": bucket.name, "Key": "run/a b+"}, bucket.server.client
    bucket.put(where["Key"], b"old")
    upload_id = client.create_multipart_upload(**where)["UploadId"]

    def list_by_prefix(_, forward):  # MinIO lists only the uploads of one whole key.
        assert forward().status == 200
        return uploads_page([(where["Key"], ""), (where["Key"], upload_id)])

    proxy.inject(list_by_prefix)
    async with gpuio.Context(**bucket.behind(proxy)) as ctx:
        await discard(ctx, bucket.uri("run/"), lambda name: True)
    assert "Uploads" not in client.list_multipart_uploads(Bucket=bucket.name, Prefix=where["Key"])
    assert bucket.get(where["Key"]) == b"old"


async def test_a_folder_without_uploads_has_nothing_to_abort(bucket):
    async with gpuio.Context(**bucket.options) as ctx:
        await discard(ctx, bucket.uri("run"), pytest.fail)
