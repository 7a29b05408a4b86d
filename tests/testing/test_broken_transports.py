"""The conformance suite passes the example transport, and fails it once it is broken."""

import pytest

from tests.support import ROOT

EXAMPLE = ROOT / "examples/tar_transport"

BREAKS = {
    "one lane": (
        "self._transport.lanes[slice_.urgent]",
        "self._transport.lanes[False]",
        "outranks and small",
    ),
    "no stop": ("slice_.state.set()", "pass", "cancel_stops"),
    "no preemption": ("slice_.state.set()", "pass", "earlier-deadline"),
    "reports before it stops": (
        "slice_.state.set()",
        "host = self._transport.host; report = host.finished; "
        "host.finished = lambda other, *how: other is slice_ or report(other, *how); "
        "host.post(lambda: report(slice_, 0, False, None))",
        "nothing_touches and cancel and 16777216",
    ),
    "reports twice": (
        "host.post(lambda: host.finished(slice_, position - slice_.start, at_end, error))",
        "host.post(lambda: [host.finished(slice_, position - slice_.start, at_end, error) "
        "for _ in 'ab'])",
        "stat_tells",
    ),
    "reports from its thread": (
        "host.post(lambda: host.finished(slice_, position - slice_.start, at_end, error))",
        "host.finished(slice_, position - slice_.start, at_end, error)",
        "stat_tells",
    ),
    "reads past the end": ("self._info.size - offset", "nbytes", "past_the_end and 1000"),
    "wrong errno": ("errno.ENOENT", "errno.EIO", "enoent"),
    "declares too much": ("{Capability.GPU}", "{Capability.LIST}", "lists_its_names"),
}


@pytest.fixture
def conform(pytester):
    """Runs the example's tests on a version of its source, which its entry point names."""

    def conform(source, *arguments):
        info = pytester.mkdir("gpuio_tar-0.1.0.dist-info")
        (info / "METADATA").write_text("Name: gpuio-tar\nVersion: 0.1.0\n")
        (info / "entry_points.txt").write_text("[gpuio.transports]\ntar = gpuio_tar:TarTransport\n")
        pytester.makepyfile(gpuio_tar=source, test_tar=(EXAMPLE / "test_gpuio_tar.py").read_text())
        return pytester.runpytest_subprocess("--tb=line", *arguments)

    return conform


@pytest.mark.parametrize(("old", "new", "tests"), BREAKS.values(), ids=BREAKS)
def test_the_suite_catches_a_transport_that_is_broken(conform, old, new, tests):
    source = (EXAMPLE / "gpuio_tar.py").read_text()
    assert source.count(old) == 1
    if "nothing_touches" in tests:  # The cancel must come between a read and its copy.
        source = source.replace("copy_in(transfer", "threading.Event().wait(0.1); copy_in(transfer")
    outcomes = conform(source.replace(old, new), "-k", tests).parseoutcomes()
    assert outcomes.get("failed", 0) + outcomes.get("errors", 0) == 1


def test_and_passes_those_tests_while_it_is_whole(conform):
    chosen = " or ".join(f"({tests})" for *_, tests in BREAKS.values())
    result = conform(
        (EXAMPLE / "gpuio_tar.py").read_text(),
        "-k",
        chosen,
        "-oasyncio_default_test_loop_scope=session",
    )
    result.assert_outcomes(passed=7, skipped=1)
