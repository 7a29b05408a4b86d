"""Sends bytes between two links in one process, to see that UCX or libfabric carries them."""

import asyncio
import os
from typing import TYPE_CHECKING, TypeAlias

from gpuio.device import HOST, _gpu
from gpuio.transports.remote.endpoint import Messages

if TYPE_CHECKING:
    from gpuio.transports.remote import libfabric, ucx

Link: TypeAlias = "ucx.UcxEndpoint | libfabric.LibfabricEndpoint"

CONNECT_S = 45.0
"""Longer than a client waits for a link, since the trials may have to share one CPU."""


async def arrives_intact(here: Link, there: Link, nbytes: int) -> bool:
    """Connects the two, and closes both."""
    sent, received = os.urandom(nbytes), bytearray(nbytes)
    try:
        await asyncio.gather(
            here.connect(there.address, CONNECT_S), there.connect(here.address, CONNECT_S)
        )
        moves = [
            link.move(Messages(link is there, False, 1, HOST, [_gpu.inspect(data)[:2]]))
            for link, data in ((here, received), (there, sent))
        ]
        for move in moves:
            await move
    finally:
        here.close()
        there.close()
    return received == sent
