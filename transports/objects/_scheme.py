"""`Scheme`, the part of a store that a context needs within the application's call."""

import abc
from typing import ClassVar

from gpuio.transports import Capability, Host, Source


class Scheme(abc.ABC):
    """What a scheme can do, and which sources it takes.

    It is imported and made within the application's call, so both must be quick. Any thread may
    call its methods, and they must not block.
    """

    capabilities: ClassVar[frozenset[Capability]] = frozenset()
    """What it can do besides reading and `stat`. The transport adds `Capability.GPU`."""
    options: ClassVar[tuple[str, ...]] = ()
    """As `Transport.options`."""
    upload_protocol: ClassVar[str] = ""
    """The name of its class in `_upload_protocols`, if it takes writes. The transport then adds the
    capabilities `REPLACE` and `DURABLE`, and derives an upload's requests from `read_request`."""
    version_check_s: ClassVar[float] = 10.0
    """As `Transport.version_check_s`. Any read of another version fails by itself meanwhile."""
    has_branches: ClassVar[bool] = False
    """As `Transport.has_branches`."""

    def __init__(self, host: Host) -> None:
        self.host = host

    def check(self, source: Source) -> None:  # noqa: B027
        """As `Transport.check`."""

    @abc.abstractmethod
    def locate(self, source: Source) -> str:
        """Return the name of the source's target, such as "s3://bucket". It holds no secret."""
