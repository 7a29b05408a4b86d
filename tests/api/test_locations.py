from pathlib import Path

import pytest

import gpuio


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("/data/run", "/data/run/50% ?.bin"),
        (Path("run"), "run/50% ?.bin"),
        ("s3://bucket/run/", "s3://bucket/run/50%25%20%3F.bin"),
        ("rdma://host:7000/run?via=tcp", "rdma://host:7000/run/50%25%20%3F.bin?via=tcp"),
        ("https://me:pw@host/run?sig=1", "https://me:pw@host/run/50%25%20%3F.bin?sig=1"),
    ],
)
def test_join_takes_the_name_literally_and_keeps_the_query(folder, expected):
    assert gpuio.join(folder, "50% ?.bin") == expected


@pytest.mark.parametrize("folder", ["/data/run", "s3://bucket/run"])
def test_join_does_not_drop_the_folder_for_an_absolute_name(folder):
    with pytest.raises(ValueError, match="cannot start with a slash"):
        gpuio.join(folder, "/other")


def test_masked_hides_what_may_be_secret():
    assert gpuio.masked("https://me:pw@host/run?sig=1") == "https://***@host/run?***"
    assert gpuio.masked(Path("/data/run")) == "/data/run"


async def test_a_context_says_whether_it_blocks(ctx):
    with gpuio.Context() as blocking:
        assert blocking.blocking and not ctx.blocking
