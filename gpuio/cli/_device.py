"""Where a command puts its bytes."""

from gpuio._base.errors import UnavailableError
from gpuio._base.options import resolve_options
from gpuio.device import HOST, _vendors, gpu_named


def choose(given: str | None) -> tuple[int, str | None]:
    """The GPU that --device or GPUIO_DEVICE names, or the first; else the host, and why."""
    name = resolve_options(device=given).device
    if name == "cpu":
        return HOST, None
    if name:
        return gpu_named(name), None
    reasons = []
    # A command imports no framework that would have loaded HIP, so it asks for that by name.
    for kind in ("cuda", "rocm") if _vendors.amd_is_expected else ("cuda",):
        try:
            return gpu_named(kind), None
        except UnavailableError as error:
            reasons.append(str(error))
    return HOST, "; ".join(dict.fromkeys(reasons))
