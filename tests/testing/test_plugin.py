"""The plugin, as a user's project meets it: by its entry point, in a process of its own."""

import re

import pytest

from tests import gpu

BOTH_LOOPS = """
    import asyncio, uvloop

    def pytest_asyncio_loop_factories(config, item):
        return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
"""


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # Other plugins would warn of it.

    def run(tests, *arguments):
        pytester.makepyfile(tests)
        strict = ["--strict-markers", "-Werror", "-oasyncio_default_fixture_loop_scope=function"]
        return pytester.runpytest_subprocess(*strict, "-rA", *arguments)

    return run


@pytest.mark.parametrize("mode", ["strict", "auto"])
def test_the_fixtures_work_on_both_loops_and_in_plain_tests(pytester, project, mode):
    pytester.makeconftest(BOTH_LOOPS)
    result = project(
        """
        import asyncio, pytest, uvloop, gpuio

        @pytest.mark.asyncio
        async def test_simulated(gpuio_ctx, gpuio_sim):
            gpuio_sim.target("/data", latency=0.01)
            gpuio_sim.put("/data/x", b"abc")
            assert await gpuio_ctx.read("/data/x", bytearray(3)) == 3
            real = isinstance(asyncio.get_running_loop(), uvloop.Loop)
            assert gpuio_sim.time() == pytest.approx(0 if real else 0.01)

        @pytest.mark.asyncio(loop_scope="module")
        @pytest.mark.parametrize("turn", [1, 2])
        async def test_on_a_shared_loop(gpuio_sim, gpuio_ctx, turn):
            await gpuio_ctx.write("/x", b"1")
            assert len(gpuio_sim.requests) == 1

        @pytest.mark.asyncio
        @pytest.mark.gpuio(engine="native")
        async def test_real(gpuio_ctx, tmp_path):
            await gpuio_ctx.write(tmp_path / "x", b"abc")
            assert (tmp_path / "x").read_bytes() == b"abc"

        def test_blocking(gpuio_sim, gpuio_ctx):
            assert gpuio_ctx.write("/x", b"abc") == 3

        def test_a_whole_program(gpuio_sim):
            asyncio.run(asyncio.sleep(3600))
            assert gpuio_sim.time() == 3600
        """,
        f"--asyncio-mode={mode}",
    )
    result.assert_outcomes(passed=10)


def test_a_leak_an_unretrieved_failure_and_a_swallowed_misuse_each_fail_their_own_test(
    pytester, project
):
    pytester.makeconftest(BOTH_LOOPS)
    result = project(
        """
        import asyncio, contextlib, pytest, gpuio
        from gpuio.testing import FakeGpuBuffer

        @pytest.fixture
        def slow(gpuio_sim):
            gpuio_sim.target("/", latency=100)
            gpuio_sim.put("/x", b"1")

        async def test_leak(slow, gpuio_ctx):
            gpuio_ctx.read("/x", bytearray(1))

        async def test_leak_in_a_task_and_a_context_of_the_application(slow):
            global kept
            kept = asyncio.create_task(gpuio.Context().read("/x", bytearray(1)))

        def test_blocking_leak(slow, gpuio_ctx):
            gpuio_ctx.read("/x", bytearray(1), wait=False)

        @pytest.mark.gpuio(allow_leaks=True)
        async def test_allowed(slow, gpuio_ctx):
            gpuio_ctx.read("/x", bytearray(1))

        async def test_unretrieved(gpuio_sim, gpuio_ctx):
            gpuio_ctx.read("/missing", bytearray(1))
            await asyncio.sleep(0)

        async def test_swallowed(tmp_path):
            async with gpuio.Context() as ctx:
                ctx.write(tmp_path / "x", buffer := FakeGpuBuffer(1))
                with contextlib.suppress(Exception):
                    buffer.fill(0)

        async def test_innocent(gpuio_sim, gpuio_ctx):
            await gpuio_ctx.write("/x", b"1")
        """,
        "--asyncio-mode=auto",
    )
    result.assert_outcomes(failed=7, errors=2, passed=6)
    output = result.stdout.str()
    assert len(re.findall(r"^  request \d+, the read of '/x', is running", output, re.M)) >= 5
    result.stdout.fnmatch_lines(["ERROR *test_unretrieved*", "FAILED *test_swallowed*"])
    result.stdout.fnmatch_lines(["E *BufferInUseError: a GPU buffer was written while*"])


def test_a_failure_prints_the_seed_that_replays_it(project):
    tests = """
        import pytest

        async def test_dice(gpuio_sim, gpuio_ctx):
            gpuio_sim.target("/", jitter=1)
            await gpuio_ctx.write("/x", b"1")
            pytest.fail(f"took {gpuio_ctx.time()}")

        @pytest.mark.gpuio(seed=5)
        def test_pinned(gpuio_sim):
            assert gpuio_sim.seed == 5
    """
    first = project(tests, "--asyncio-mode=auto", "--show-capture=no")
    first.assert_outcomes(failed=1, passed=1)
    (option,) = set(re.findall(r"--gpuio-seed=\d+", first.stdout.str()))
    again = project(tests, "--asyncio-mode=auto", option)
    assert len(set(re.findall(r"took 0?1?\.\d{10}", first.stdout.str() + again.stdout.str()))) == 1


GPU_TESTS = """
    import pytest

    @pytest.mark.gpu
    def test_one(): pass

    @pytest.mark.gpu(count=99)
    def test_many(): pass
"""


def test_the_gpu_marker_skips_with_a_reason(project):
    result = project(GPU_TESTS)
    result.assert_outcomes(passed=int(gpu.IS_PRESENT), skipped=2 - gpu.IS_PRESENT)
    why = "this machine has *" if gpu.IS_PRESENT else "*NVIDIA driver*"
    result.stdout.fnmatch_lines([f"SKIPPED *.py:*: needs 99 GPUs: {why}"])


def test_a_project_that_has_a_gpu_marker_of_its_own_keeps_it(pytester, project):
    pytester.makeini("[pytest]\nmarkers = gpu: runs on Metal")
    project(GPU_TESTS).assert_outcomes(passed=2)


def test_other_tests_get_no_import_no_fixture_and_no_patch(project):
    result = project(
        """
        import asyncio, sys

        def test_plain(request):
            assert request.config.pluginmanager.has_plugin("gpuio")
            assert not {"gpuio", "uvloop"} & set(sys.modules)
            assert not [name for name in request.fixturenames if "gpuio" in name]

        def test_simulated(gpuio_sim): pass

        def test_plain_again():
            assert asyncio.BaseEventLoop.run_forever.__name__ == "run_forever"
        """
    )
    result.assert_outcomes(passed=3)


def test_mistakes_in_fixtures_and_markers_stay_with_their_tests(project):
    result = project(
        """
        import contextlib, pytest, gpuio
        from gpuio.testing import FakeGpuBuffer, Simulator

        @pytest.fixture
        def careless(tmp_path):
            async def misuse():
                async with gpuio.Context() as ctx:
                    ctx.write(tmp_path / "x", buffer := FakeGpuBuffer(1))
                    with contextlib.suppress(Exception):
                        buffer.fill(0)
            yield
            gpuio.run(misuse())

        def test_teardown(careless): pass
        def test_innocent(): pass

        @pytest.mark.gpuio(sead=5)
        def test_misspelt(gpuio_sim): pass

        @pytest.mark.gpuio(stall_timeout=1000)
        def test_stalled(gpuio_sim, gpuio_ctx):
            gpuio_sim.target("/", latency=0)
            gpuio_sim.stall()
            gpuio_ctx.stat("/", wait=False)
        """
    )
    result.assert_outcomes(passed=2, errors=2, failed=1)
    result.stdout.fnmatch_lines(["The marker gpuio takes only the keywords seed, *"])
    result.stdout.fnmatch_lines(["ERROR *test_teardown*", "ERROR *misspelt*", "FAILED *stalled*"])
