"""The ways that the trials' bytes really took, and so whether each requirement is met."""

import re

from gpuio.cli.doctor._findings import TRIAL_BYTES, Chart, Facts
from gpuio.transports.remote import _router, ucx

REQUIREMENTS = ("gpu", "gds", "rdma")

# A route's reason, the topic of the problems that would explain it, and the fix if none does.
REASONS = (
    ("GDS only for files", "raw", "keep the data in a file, on ext4 or XFS"),
    ("NVMe commands", "raw", "use a newer kernel, or the block device"),
    ("POSIX IO mode", "gds", 'drop "vanilla_posix_io_mode" from cufile.json'),
    ("no GPUDirect Storage|KvikIO", "gds", "see the logs under --json, and NVIDIA's gdscheck -p"),
    ("O_DIRECT|direct IO", "o_direct", "keep the data on a file system such as ext4 or XFS"),
    ("io_uring", "io_uring", "raise ulimit -l, and allow io_uring in the seccomp profile"),
    ("refuses to pin", "memlock", "free some host memory"),
    ("GPU memory", "gpudirect_rdma", "run gpuio doctor on the server too"),
    ("RDMA|UCX", "rdma", "both machines need an RDMA card and a UCX with verbs"),
)


def examine(chart: Chart) -> None:
    outcome = chart.outcomes["storage"]
    chart.routes += outcome.get("routes", [])
    if failure := outcome.get("failure"):
        fix = "see that it can be read, and that its mount or server answers"
        if re.search("GPU|KvikIO", failure.replace(chart.source, "")):
            fix = "mend that first; to try without, unset GPUIO_ENGINE and pass --device cpu"
        chart.warn("transfer", f"No transfer from {chart.source}: {failure}", fix)
    for route in chart.routes:
        if not route["intact"]:
            fix = "unless it was being written just then, trust nothing from it: run gpuio check"
            chart.warn("transfer", f"WRONG BYTES came by {route['path']}", fix)
    _explain(chart, outcome.get("log", []))

    remote = next((route for route in chart.routes if route["transport"] == "rdma"), None)
    if not chart.source.lower().startswith("rdma://"):
        remote = _to_a_like_machine(chart)
    local = next((route for route in chart.routes if route["transport"] == "nvme"), None)
    no_gpu = chart.facts["gpu"]["why_unusable"] or (None if chart.gpu else 'the device is "cpu"')
    if chart.facts["rocm"]["tried"]:
        no_gpu = chart.facts["rocm"]["why_unusable"]
    chart.obstacles = {
        "gpu": no_gpu,
        "gds": no_gpu or _unless(local, ("gds",), failure or f"{chart.source} is not a local path"),
        "rdma": _unless(remote, _router.RDMA_TRANSPORTS, failure or "there was no transfer"),
    }


def _explain(chart: Chart, log: list[str]) -> None:
    """No reason goes without a fix."""
    errors = re.findall(r"ERROR +(?:\S+:\d+ )?(.+)", "\n".join(log))
    errors = errors or [line for line in log if "cufile" in line.lower()]  # before its log opens
    for reason in chart.reasons:
        matches = (rest for pattern, *rest in REASONS if re.search(pattern, reason))
        topic, fix = next(matches, ("route", "see Routes in the manual"))
        if topic == "gds" and errors:
            chart.warn(topic, f"cuFile's log says: {errors[0]}", fix)
        elif not chart.has_problem(topic):
            chart.warn(topic, reason[0].upper() + reason[1:], fix)


def _to_a_like_machine(chart: Chart) -> Facts:
    """What the router would choose for a machine like this one, on the link that was tried."""
    outcome, amds = chart.outcomes["network"], chart.facts["rocm"]["tried"]
    on_gpu, device = bool(amds or chart.gpu), amds or chart.facts["gpu"]["tried"] or "cpu"
    features = ucx.features()
    link = _router.Linked(*outcome["link"]) if "link" in outcome else None
    why_not = chart.facts["rdma"]["why_no_ucx"] or "UCX has no verbs transport"
    chosen = _router.choose(
        _router.Wishes(None, None),
        _router.Ends(features, features, outcome.get("missing"), is_loopback=False),
        _router.Cargo(on_gpu, False, TRIAL_BYTES, False, False, bool(amds)),
        link or why_not,
    )
    assert chosen
    route = {"device": device, **chosen._asdict(), "intact": True}
    chart.facts["rdma"]["route_to_a_like_machine"] = chosen._asdict()
    return route


def _unless(route: Facts | None, paths: tuple[str, ...], untried: str) -> str | None:
    if not route:
        return untried
    if not route["intact"]:
        return "wrong bytes came"
    if route["path"].startswith(paths):
        return None
    return route["reason"] or f"the bytes took the path {route['path']}"
