"""Bad arguments raise from the call, and name the source."""

import numpy as np
import pytest

from tests.support import blank, run_python


@pytest.mark.parametrize(
    ("options", "error", "why"),
    [
        ({"offset": -1}, ValueError, "-1 is negative"),
        ({"offset": 2**63}, ValueError, "too large"),
        ({"offset": 1.0}, TypeError, "must be an integer"),
        ({"timeout": float("nan")}, ValueError, "timeout must be a number"),
        ({"deadline": "soon"}, TypeError, "deadline must be a number"),
    ],
)
async def test_a_bad_option_of_a_transfer(ctx, path, options, error, why):
    for call in (ctx.read, ctx.write):
        with pytest.raises(error, match=rf"data\.bin: .*{why}"):
            call(path, blank(1), **options)
    assert await ctx.read(path, blank(1), np.int64(3), timeout=np.float32(60)) == 1


@pytest.mark.parametrize("priority", ["URGENT", "high", 0, None])
async def test_an_unknown_priority_names_the_source_and_the_known_ones(ctx, path, priority):
    with pytest.raises(ValueError, match=f"{path.name}: .* urgent, normal, background"):
        ctx.read(path, blank(1), priority=priority)


SHARED = blank(4, 8)


@pytest.mark.parametrize(
    ("buffers", "offsets", "rows", "why"),
    [
        (SHARED, [0, -8], None, "negative"),
        (SHARED, np.array([2**63 + 1], np.uint64), None, "too large"),
        (SHARED, [0] * 5, None, "no row 4"),
        (SHARED, [0], [-1], "no row -1"),
        (SHARED, [0, 8], [1], "rows has the shape"),
        (SHARED, [[0]], None, "offsets has the shape"),
        (SHARED, [0, 8, 16], [1, 2, 1], "named twice"),
        (SHARED.T, [0], None, "rows are strided"),
        (np.zeros(()), [0], None, "no rows"),
        (np.lib.stride_tricks.as_strided(SHARED, (2, 8), (4, 1)), [0, 8], None, "named twice"),
        ([SHARED[0], SHARED[1]], [0], None, "offsets has the shape"),
        ([SHARED[1], SHARED[:2]], [0, 8], None, "named twice"),
        ([SHARED, SHARED[1:]], [[0, 0], [0, 0]], None, "named twice"),
        ([SHARED, blank(1, 8)], [[0], [0]], [2], "no row 2"),
        ([SHARED], [0], [0], "offsets has the shape"),
    ],
)
async def test_a_bad_layout_of_pieces(ctx, path, buffers, offsets, rows, why):
    with pytest.raises(ValueError, match=rf"data\.bin: .*{why}"):
        ctx.read_many(path, buffers, offsets, rows=rows)


@pytest.mark.parametrize("offsets", [[0.5], [True], 3, ["0"], [2**70]])
async def test_offsets_must_be_integers(ctx, path, offsets):
    with pytest.raises(TypeError, match="offsets must be"):
        ctx.read_many(path, SHARED, offsets)


async def test_a_write_may_repeat_a_source_but_not_a_place_in_the_file(ctx, tmp_path):
    rows = np.frombuffer(b"aabb", np.uint8).reshape(2, 2)
    with pytest.raises(ValueError, match="named twice"):
        ctx.write_many(tmp_path / "x", rows, [5, 4])
    await ctx.write_many(tmp_path / "x", rows, [4, 0, 2], rows=[1, 1, 0])
    assert (tmp_path / "x").read_bytes() == b"bbaabb"


async def test_nothing_to_move_still_needs_the_file(ctx, path):
    assert await ctx.read(path, blank(0), 1 << 40) == 0
    assert await ctx.read_many(path, [], []) == await ctx.read_many(path, SHARED, []) == 0
    assert await ctx.write(path, b"") == path.stat().st_size == 0
    with pytest.raises(FileNotFoundError):
        await ctx.read(path.with_name("missing"), blank(0))


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("nope://bucket/x", "unknown scheme 'nope': use .*file://, .*nvme://"),
        ("file:///what?.bin", "Write a question mark in a name as %3F"),
        ("file:///x?direct=true", "unknown option 'direct': file:// takes fallback"),
        ("file:///x?fallback=maybe", "true or false"),
        ("file:///x?fallback=true&fallback=false", "given twice"),
        ("file://data/x", "absolute path and no host"),
        ("nvme://", "absolute path and no host"),
        ("file:///x%00y", "null byte"),
        pytest.param("/x\ud800", r"'/x.ud800': a name in .* cannot hold", id="surrogate"),
    ],
)
async def test_a_bad_source(ctx, source, why):
    with pytest.raises(ValueError, match=why):
        ctx.read(source, blank(1))


async def test_swapped_arguments_are_a_type_error(ctx, path):
    with pytest.raises(TypeError, match="a path or a URI, not ndarray"):
        ctx.read(blank(1), path)


async def test_a_rename_stays_within_a_transport(ctx, path):
    with pytest.raises(ValueError, match="different transports"):
        ctx.rename(path, "manual://a/x")


def test_a_package_adds_a_scheme_by_entry_point(tmp_path):
    info = tmp_path / "by_hand-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: by-hand\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[gpuio.transports]\nhand = tests.manual:ManualTransport"
    )
    program = """
        import sys, gpuio
        sys.path.append(sys.argv[1])
        with gpuio.Context() as ctx:
            print(ctx.stat("hand://a/x").size)
    """
    assert run_python(program, tmp_path) == str(1 << 40)
