"""How much work the queue of a mount or a drive hands out at once."""

from gpuio.transports import Host, Target

URGENT_WINDOW_BYTES_PER_THREAD = 4 << 20
BULK_WINDOW_BYTES = 1 << 30  # twenty milliseconds of the bus


def disk_target(name: str, host: Host) -> Target:
    """With the windows that suit a mount or a raw drive."""
    return Target(name, host.options.threads * URGENT_WINDOW_BYTES_PER_THREAD, BULK_WINDOW_BYTES)
