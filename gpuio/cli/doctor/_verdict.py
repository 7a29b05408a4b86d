"""Examines the routes that the probes' bytes really took, and decides each requirement."""

import re

from gpuio.cli.doctor._findings import PROBE_BYTES, Facts, Findings
from gpuio.transports.remote import _router, ucx
from gpuio.transports.remote._route_options import RouteOptions

REQUIREMENTS = ("gpu", "gds", "rdma")

# Each row has a pattern for a route's reason, the topic whose problems would explain that reason,
# and the fix to give if that topic has no problem.
FIXES_BY_REASON = (
    ("GDS only for files", "raw", "keep the data in a file, on ext4 or XFS"),
    ("NVMe commands", "raw", "use a newer kernel, or the block device"),
    ("POSIX IO mode", "gds", 'drop "vanilla_posix_io_mode" from cufile.json'),
    ("no GPUDirect Storage|KvikIO", "gds", "see the logs under --json, and NVIDIA's gdscheck -p"),
    ("O_DIRECT|direct IO", "o_direct", "keep the data on a file system such as ext4 or XFS"),
    ("io_uring", "io_uring", "raise ulimit -l, and allow io_uring in the seccomp profile"),
    ("refuses to pin", "memlock", "free some host memory"),
    ("encrypt=true", "trust", "drop ?encrypt=true, or ?via= and ?use_gdr="),
    ("trusted network", "trust", "keep TLS unless nobody else can reach the network"),
    ("ignores Range", "store", "use a server that takes ranges, or download the object first"),
    ("GPU memory", "gpudirect_rdma", "run gpuio doctor on the server too"),
    ("RDMA|UCX", "rdma", "both machines need an RDMA card and a UCX with verbs"),
)


def examine(findings: Findings) -> None:
    result = findings.results["storage"]
    findings.routes += result.get("routes", [])
    failure = result.get("failure")
    if failure and not findings.has_problem("store"):
        fix = "see that it can be read, and that its mount or server answers"
        if re.search("GPU|KvikIO", failure.replace(findings.source, "")):
            fix = "mend that first; to try without, unset GPUIO_ENGINE and pass --device cpu"
        findings.add_problem("transfer", f"No transfer from {findings.source}: {failure}", fix)
    for route in findings.routes:
        if not route["intact"]:
            fix = "unless it was being written just then, trust nothing from it: run gpuio check"
            findings.add_problem("transfer", f"WRONG BYTES came by {route['path']}", fix)
    _add_fixes_for_reasons(findings, result.get("log", []))

    remote = next((route for route in findings.routes if route["transport"] == "rdma"), None)
    if not findings.source.lower().startswith("rdma://"):
        remote = _route_to_a_like_machine(findings)
    local = next((route for route in findings.routes if route["transport"] == "nvme"), None)
    no_gpu = findings.facts["gpu"]["why_unusable"] or (
        None if findings.gpu else 'the device is "cpu"'
    )
    if findings.facts["rocm"]["tried"]:
        no_gpu = findings.facts["rocm"]["why_unusable"]
    findings.obstacles = {
        "gpu": no_gpu,
        "gds": no_gpu
        or _why_not_taken(local, ("gds",), failure or f"{findings.source} is not a local path"),
        "rdma": _why_not_taken(remote, _router.RDMA_TRANSPORTS, failure or "there was no transfer"),
    }


def _add_fixes_for_reasons(findings: Findings, log: list[str]) -> None:
    """Make sure that every reason for a slower route has a problem that gives a fix."""
    errors = re.findall(r"ERROR +(?:\S+:\d+ )?(.+)", "\n".join(log))
    # Errors from before cuFile opened its log have no fixed format.
    errors = errors or [line for line in log if "cufile" in line.lower()]
    for reason in findings.reasons:
        matches = (rest for pattern, *rest in FIXES_BY_REASON if re.search(pattern, reason))
        topic, fix = next(matches, ("route", "see Routes in the manual"))
        if topic == "gds" and errors:
            findings.add_problem(topic, f"cuFile's log says: {errors[0]}", fix)
        elif not findings.has_problem(topic):
            findings.add_problem(topic, reason[0].upper() + reason[1:], fix)


def _route_to_a_like_machine(findings: Findings) -> Facts:
    """Return the route that would be chosen to a server like this machine, on the probed link.

    This judges the hardware, so it assumes that both ends would say that the network is trusted.
    """
    result, amd_gpu = findings.results["network"], findings.facts["rocm"]["tried"]
    on_gpu, device = (
        bool(amd_gpu or findings.gpu),
        amd_gpu or findings.facts["gpu"]["tried"] or "cpu",
    )
    features = ucx.features()
    link = _router.LinkInfo(*result["link"]) if "link" in result else None
    why_not = findings.facts["rdma"]["why_no_ucx"] or "UCX has no verbs transport"
    chosen = _router.choose(
        RouteOptions(None, None),
        _router.PeerFeatures(
            features, features, result.get("missing"), is_loopback=False, is_trusted=True
        ),
        _router.TransferTraits(on_gpu, False, PROBE_BYTES, False, False, bool(amd_gpu)),
        link or why_not,
    )
    assert chosen
    route = {"device": device, **chosen._asdict(), "intact": True}
    findings.facts["rdma"]["route_to_a_like_machine"] = chosen._asdict()
    return route


def _why_not_taken(route: Facts | None, paths: tuple[str, ...], untried: str) -> str | None:
    """Return None if the bytes came intact by one of `paths`, and otherwise the reason."""
    if not route:
        return untried
    if not route["intact"]:
        return "wrong bytes came"
    if route["path"].startswith(paths):
        return None
    return route["reason"] or f"the bytes took the path {route['path']}"
