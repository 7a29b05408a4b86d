"""hf://, on a stand-in Hub."""

import asyncio
import errno
import hashlib
import io
import json
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save

import gpuio
from gpuio._base.source import parse
from gpuio.checkpoints import _shard
from gpuio.transports.objects import _hub
from gpuio.transports.objects._hub_uri import address_of
from tests.gpu import GpuArray
from tests.support import MiB, blank, is_open, noise, run_python, same, until
from tests.transports.objects.hub import SIGNATURE, TOKEN
from tests.transports.objects.proxy import Reply, cut, drop, status

huggingface_hub = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")


def model(value, folder=""):
    """Return the files of a model in two shards, whose tensors hold only this value."""
    index = {"weight_map": {name: f"{name}.safetensors" for name in "ab"}}
    files = {f"{name}.safetensors": save({name: np.full(9, value)}) for name in "ab"}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    return {folder + name: data for name, data in files.items()}


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def download(name, commit, files):
    """Put files into the cache, as the Hub's library does."""
    folder = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    for path, data in files.items():
        blob = folder / "blobs" / hashlib.sha256(data).hexdigest()
        link = folder / "snapshots" / commit / path
        for each in (blob, link, folder / "refs/main"):
            each.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(data)
        link.symlink_to(os.path.relpath(blob, link.parent))
    (folder / "refs/main").write_text(commit)
    assert huggingface_hub.try_to_load_from_cache(name, path) == str(link)


async def values(ctx, source):
    return {int(x[0]) for x in (await ctx.load(source, framework="numpy")).values()}


async def read(ctx, source, nbytes=1):
    await ctx.read(source, out := bytearray(nbytes))
    return bytes(out)


@pytest.fixture
async def ctx(hub):
    async with gpuio.Context() as context:
        yield context


@pytest.mark.parametrize(
    "uri",
    [
        *("hf://o/n", "hf://o/n/", "hf://models/o/n/a/b.c", "hf://datasets/o/n@v1.0/a@b"),
        *("hf://spaces/o/n/a@b/", "hf://o/n@refs/pr/3/a", "hf://o/n@a%2Fb/c", "hf://o/n@a/b/c"),
        "hf://datasets/o/n@refs/convert/parquet/default/0.parquet",
    ],
)
def test_a_uri_means_what_it_does_to_the_hubs_library(uri):
    if not hasattr(huggingface_hub, "parse_hf_uri"):
        pytest.skip("needs a newer huggingface_hub")
    theirs, ours = huggingface_hub.parse_hf_uri(uri), address_of(parse(uri))
    assert ours[:3] == (
        (f"{theirs.type}s", theirs.id),
        theirs.revision or "main",
        theirs.path_in_repo,
    )


@pytest.mark.parametrize(
    "rest",
    [
        *("", "gpt2", "o/", "datasets/o", "dataset/o/n", "buckets/o/n", "o/n@", "o/n@/a", "o/n m"),
        *(
            "o/n/../x",
            "o/n/%2E%2E/x",
            "o/n@../x",
            "o/n@..%2Fx",
            "o/n//a",
            "o/..",
            "o--p/n",
            "o/n?a=1",
        ),
    ],
)
async def test_a_malformed_uri_is_refused_in_the_call(ctx, rest):
    with pytest.raises(ValueError, match=r"^hf://"):
        ctx.stat(f"hf://{rest}")


async def test_reads_give_the_bytes_and_ask_the_hub_once_for_each_file(hub, ctx):
    data, name = noise(9 * MiB), "a b/+%é#?.bin"
    hub.push("o/n", {name: data.tobytes(), "empty": b""}, "a/b", "datasets")
    uri = "hf://datasets/o/n@a%2Fb/a b/+%25é#%3F.bin"
    out = GpuArray(blank(data.size))
    request = ctx.read(uri, out)
    assert await request == data.size and same(out.get(), data)
    assert request.route.transport == "hf" and len(hub.site.seen) == 2
    async with ctx.open(uri) as handle:
        for offset in range(5):
            await handle.read(part := blank(7), offset)
            assert same(part, data[offset : offset + 7])
    assert len(hub.site.seen) == 3
    assert await ctx.read("hf://datasets/o/n@a%2Fb/empty", blank(1), partial=True) == 0


async def test_listings_have_every_page_and_tell_files_from_folders(hub, ctx):
    hub.push("o/n", {f"d/{i}": b"x" * i for i in (7, 1, 2, 3, 4, 5, 6)} | {"d/e/f": b"", "c": b"1"})
    assert await ctx.list("hf://o/n") == ["c", "d"]
    entries = [gpuio.DirEntry(str(i), i, 0, False) for i in range(1, 8)]
    assert await ctx.scandir("hf://o/n/d/") == [*entries, ("e", 0, 0, True)]
    assert not hub.files.seen
    for path in ("", "/", "/d", "/d/e/"):
        assert (await ctx.stat(f"hf://o/n{path}")).is_dir
        with pytest.raises(IsADirectoryError):
            await ctx.open(f"hf://o/n{path}")
    assert await ctx.stat("hf://o/n/d/7") == (7, 0, False)
    with pytest.raises(NotADirectoryError):
        await ctx.list("hf://o/n/c")
    for call in (ctx.stat, ctx.list, ctx.open, ctx.load):
        with pytest.raises(FileNotFoundError, match="no such file or folder"):
            await call("hf://o/n/absent")


async def test_it_only_reads(hub, ctx):
    for request in (ctx.write("hf://o/n/a", b"x"), ctx.remove("hf://o/n/a")):
        with pytest.raises(OSError, match="does not support"):
            await request
    assert not hub.site.seen


@pytest.mark.parametrize(
    "source",
    [
        *("hf://o/n", "hf://o/n/unet", "hf://o/n@main/model.safetensors.index.json"),
        ["hf://o/n/a.safetensors", "hf://o/n@main/b.safetensors"],
    ],
    ids=str,
)
async def test_a_load_stays_on_one_commit_while_the_branch_moves(hub, ctx, source, monkeypatch):
    monkeypatch.setattr(_hub, "REMEMBER_S", 0)
    monkeypatch.setattr(_shard, "MAX_SHARDS_KEPT_OPEN", 0)

    def push(*_):
        return hub.push("o/n", model(len(hub.site.seen)) | model(len(hub.site.seen), "unet/"))

    push()
    hub.site.inject(lambda _, forward: (forward(), push())[0], times=None)
    assert await values(ctx, source) == {0}
    assert sum("/revision/" in seen.target for seen in hub.site.seen) == 1


async def test_a_resolved_branch_keeps_its_files_after_a_push(hub, ctx, monkeypatch):
    monkeypatch.setattr(_hub, "REMEMBER_S", 0)
    commit = hub.push("o/n", {"a b/v": b"1"})
    for below in ("", "/a%20b/", "/a%20b/v"):
        assert (uri := await ctx.resolve_branch(f"hf://o/n{below}")) == f"hf://o/n@{commit}{below}"
    hub.push("o/n", {"a b/v": b"2"})
    assert await read(ctx, uri) == b"1"
    with pytest.raises(FileNotFoundError):
        await ctx.resolve_branch("hf://o/n@missing")
    for other in ("a/path", f"{hub.site.url}/x?signature=1"):
        assert await ctx.resolve_branch(other) == other


async def test_a_load_asks_for_the_branch_anew_and_reads_share_an_answer(hub, ctx):
    first = hub.push("o/n", model(1) | {"v": b"1"})
    assert set(await asyncio.gather(*(read(ctx, "hf://o/n/v") for _ in range(20)))) == {b"1"}
    assert sum("/api/" in seen.target for seen in hub.site.seen) == 1
    hub.push("o/n", model(2) | {"v": b"2"})
    assert await values(ctx, "hf://o/n") == {2} and await read(ctx, "hf://o/n/v") == b"2"
    assert await values(ctx, f"hf://o/n@{first}") == {1}


async def test_reads_share_a_failure_but_not_a_cancel(hub, ctx):
    hub.push("o/n", {"v": b"1"})
    hub.site.inject(drop("stall"))
    first = ctx.read("hf://o/n/v", blank(1))
    while not hub.site.seen:
        await asyncio.sleep(0.01)
    second = ctx.read("hf://o/n/v", blank(1))
    await asyncio.sleep(0.05)
    first.cancel()
    assert await second == 1

    hub.site.seen.clear()
    hub.site.inject(cut(then=(answer := threading.Event())))
    hub.site.inject(status(500), times=None)
    requests = [ctx.read(f"hf://o/other/{i}", blank(1)) for i in range(8)]
    answer.set()  # Only reads that have been made by the time of a failure can share it.
    errors = await asyncio.gather(*requests, return_exceptions=True)
    assert [error.filename for error in errors] == [f"hf://o/other/{i}" for i in range(8)]
    assert len(hub.site.seen) <= 20


async def test_an_array_keeps_its_commit_and_never_asks_again(hub, ctx, monkeypatch, tmp_path):
    monkeypatch.setattr(_hub, "REMEMBER_S", 0)
    hub.push("o/n", {"x.npy": npy(np.full(MiB, 1))})
    array = await ctx.array("hf://o/n/x.npy", framework="numpy")
    hub.push("o/n", {"x.npy": npy(np.full(MiB, 2))})
    hub.site.seen.clear()
    await ctx.write(tmp_path / "other", b"x")  # After this, arrays check their names.
    assert await array.fetch(-1) == 1 and not hub.site.seen
    array.invalidate()
    assert await array.fetch(-1) == 2


@pytest.mark.parametrize("is_in_a_file", [False, True])
async def test_the_token_goes_to_the_hub_and_nowhere_else(hub, ctx, monkeypatch, is_in_a_file):
    hub.push("o/n", model(1) | {str(i): b"" for i in range(9)}, access="private")
    with pytest.raises(FileNotFoundError, match="or it is private: run hf auth login"):
        await ctx.load("hf://o/n")
    if is_in_a_file:
        Path(constants.HF_TOKEN_PATH).parent.mkdir()
        Path(constants.HF_TOKEN_PATH).write_text(f"{TOKEN}\n")
    else:
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert await values(ctx, "hf://o/n") == {1}
    assert hub.files.seen and TOKEN not in repr(hub.files.seen)


async def test_a_renamed_repository_is_followed_with_the_token(hub, ctx, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.push("o/new", model(1) | {"c": b""}, access="private")
    moved = lambda seen, _: Reply(307, {"location": seen.target.replace("/old/", "/new/")})  # noqa: E731
    hub.site.inject(moved, None, lambda seen: "/old/" in seen.target)
    assert await values(ctx, "hf://o/old") == {1}


async def test_an_expired_link_is_renewed(hub, ctx):
    hub.push("o/n", {"a": b"12"})
    async with ctx.open("hf://o/n/a") as handle:
        hub.files.inject(status(403))
        await handle.read(out := bytearray(2))
    assert out == b"12"


@pytest.mark.parametrize(
    ("uri", "token", "kind", "words"),
    [
        ("hf://o/absent", None, FileNotFoundError, "no such repository, or it is private: run"),
        ("hf://o/absent", TOKEN, FileNotFoundError, "private and the token has no access"),
        ("hf://o/n@v9", None, FileNotFoundError, "no such branch, tag or commit"),
        (f"hf://o/n@{'0' * 40}", None, FileNotFoundError, "no such branch, tag or commit"),
        ("hf://o/gated", None, PermissionError, "gated: run hf auth login"),
        ("hf://o/gated", TOKEN, PermissionError, "gated: ask for access.*restricted"),
        ("hf://o/n", f"{TOKEN}x", PermissionError, "refuses the token"),
        ("hf://o/n", f"{TOKEN}\u20ac", OSError, "'Authorization' holds a forbidden"),
    ],
)
async def test_a_refusal_says_what_to_do(hub, ctx, monkeypatch, uri, token, kind, words):
    hub.push("o/n", model(1))
    hub.push("o/gated", model(1), access="gated")
    monkeypatch.setenv("HF_TOKEN", token or "")
    with pytest.raises(kind, match=words) as raised:
        await ctx.load(uri)
    assert raised.value.filename.startswith(uri) and TOKEN not in repr(raised.value)


async def test_no_error_repeats_the_token_or_a_signature(hub, ctx, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.push("o/n", {"a": b"1"})
    hub.files.inject(lambda seen, _: Reply(403, {}, f"<Code>{seen.target}</Code>".encode()))
    with pytest.raises(PermissionError) as first:
        await read(ctx, "hf://o/n/a")
    hub.site.inject(status(403, {"x-error-message": f"{TOKEN} may not"}))
    with pytest.raises(PermissionError, match=r"\*\*\* may not") as second:
        await read(ctx, "hf://o/n/a")
    assert "madeUp" in TOKEN and "madeUp" in SIGNATURE
    assert "madeUp" not in f"{first.value} {second.value} {ctx.stats()}"


@pytest.mark.parametrize("body", [b"<html>", b"{}", b"[1]", b'{"sha": "../x"}', b'[{"type": 1}]'])
async def test_a_server_that_is_no_hub(hub, ctx, body):
    hub.site.inject(status(200, body=body), times=None)
    for uri in ("hf://o/n", f"hf://o/n@{'0' * 40}"):
        with pytest.raises(OSError, match="is HF_ENDPOINT right"):
            await ctx.list(uri)


async def test_a_file_in_the_cache_is_read_from_there(hub, ctx):
    files = model(1)
    commit = hub.push("o/n", files)
    download("o/n", commit, {"a.safetensors": files["a.safetensors"]})
    request = ctx.read(f"hf://o/n@{commit}/a.safetensors", out := GpuArray(blank(9)))
    await request
    assert out.get().tobytes() == files["a.safetensors"][:9]
    assert request.route.transport == "file" and not hub.site.seen
    assert await values(ctx, "hf://o/n") == {1}
    assert {seen.target.partition("=")[2][0] for seen in hub.files.seen} == {"b"}


async def test_the_cache_serves_a_new_commit_only_with_what_that_has_kept(hub, ctx):
    download("o/n", hub.push("o/n", model(1)), model(1))
    hub.push("o/n", model(1) | {"README.md": b""})
    assert await values(ctx, "hf://o/n") == {1} and not hub.files.seen
    hub.push("o/n", model(2))
    assert await values(ctx, "hf://o/n") == {2}


async def test_a_link_whose_blob_is_gone_is_not_in_the_cache(hub, ctx):
    download("o/n", hub.push("o/n", {"a": b"1"}), {"a": b"1"})
    next(Path(constants.HF_HUB_CACHE).glob("*/blobs/*")).unlink()
    assert await read(ctx, "hf://o/n/a") == b"1"


async def test_offline_only_the_cache_is_used(hub, ctx, monkeypatch):
    files = model(1) | model(3, "unet/") | {"x.npy": npy(np.arange(9))}
    download("o/n", hub.push("o/n", files | {"other": b"1"}), files)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert await values(ctx, "hf://o/n") == {1} and await values(ctx, "hf://o/n/unet") == {3}
    assert await ctx.list("hf://o/n/unet") == sorted(model(3))
    assert await ctx.stat("hf://o/n/x.npy") == (len(files["x.npy"]), 0, False)
    assert await (await ctx.array("hf://o/n/x.npy", framework="numpy")).fetch(5) == 5
    with pytest.raises(NotADirectoryError):
        await ctx.list("hf://o/n/x.npy")
    for uri in ("hf://o/n/other", "hf://o/n@v1/x.npy", "hf://o/absent/a"):
        for call in (ctx.stat, ctx.list, ctx.load, lambda uri: read(ctx, uri)):
            with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE is set"):
                await call(uri)
    assert not hub.site.seen


@pytest.mark.parametrize("names_the_commit", [False, True])
async def test_the_cache_stands_in_for_a_hub_that_fails(hub, ctx, caplog, names_the_commit):
    download("o/n", commit := hub.push("o/n", model(1)), model(1))
    hub.site.inject(status(502), times=None)
    assert await values(ctx, "hf://o/n" + f"@{commit}" * names_the_commit) == {1}
    assert caplog.text.count("The Hub failed (HTTP 502") == 1
    with pytest.raises(OSError, match="HTTP 502") as raised:
        await ctx.load("hf://o/absent")
    assert raised.value.errno == errno.EIO


async def test_cancels_of_cached_opens_leak_no_descriptor(hub):
    download("o/n", commit := hub.push("o/n", {"a": b"1"}), {"a": b"1"})
    async with gpuio.Context() as ctx:
        await read(ctx, uri := f"hf://o/n@{commit}/a")
        for step in range(100):
            request = ctx.read(uri, blank(1), timeout=step * 2e-5)
            await asyncio.gather(request, return_exceptions=True)
        await until(lambda: not is_open(constants.HF_HUB_CACHE))


async def test_without_the_library(ctx, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(gpuio.UnavailableError, match=r"gpuio\[hf\]"):
        await ctx.stat("hf://o/n")


def test_the_library_is_imported_on_another_thread_and_a_forked_child_works(hub):
    hub.push("o/n", {"x.npy": npy(np.arange(MiB))})
    run_python("""
import os, sys, threading, gpuio
importers, on_the_loop = [], set()
def note(event, arguments):
    if event == "import" and threading.current_thread() is threading.main_thread():
        on_the_loop.add(arguments[0].removeprefix("gpuio.transports.objects"))
    if event == "import" and arguments[0].startswith("huggingface_hub"):
        importers.append(threading.current_thread().name)
sys.addaudithook(note)
array = gpuio.open("hf://o/n/x.npy", device="cpu")
assert importers and not {"MainThread", "gpuio-objects"} & {*importers}, importers
small = {"._transport", "._scheme", "gpuio._runtime.background_import"}
small.add("gpuio._runtime.reserved_thread")
assert on_the_loop <= small, on_the_loop
if not (child := os.fork()):
    os._exit(int(array[-2] != 2**20 - 2))
assert os.waitpid(child, 0)[1] == 0
""")


@pytest.mark.objects
def test_a_public_model(tmp_path, monkeypatch):
    """This is the one test that reaches a server which it has not started."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    try:
        huggingface_hub.model_info(name, timeout=10)
    except Exception as error:
        pytest.skip(f"needs the Hub ({type(error).__name__})")
    with gpuio.Context() as ctx:
        assert "config.json" in ctx.list(f"hf://{name}/1_Pooling")
        direct = ctx.load(f"hf://{name}", framework="numpy")
        expected = load_file(huggingface_hub.hf_hub_download(name, "model.safetensors"))
        cached = ctx.load(f"hf://{name}", framework="numpy", wait=False)
        for tensors in (direct, cached.result()):
            assert tensors.keys() == expected.keys()
            assert all(np.array_equal(tensors[key], expected[key]) for key in expected)
        assert cached.route.transport == "file"
