"""Sends bytes between two endpoints in one process, to see that UCX or libfabric carries them."""

import asyncio
import os
from typing import TYPE_CHECKING, TypeAlias

from gpuio.device import HOST, memory_of
from gpuio.transports.remote.endpoint import Messages

if TYPE_CHECKING:
    from gpuio.transports.remote import libfabric, ucx

AnyEndpoint: TypeAlias = "ucx.UcxEndpoint | libfabric.LibfabricEndpoint"

LOOPBACK_CONNECT_S = 45.0
"""This is longer than a client waits to connect, since all the probes may share one CPU."""


async def arrives_intact(receiver: AnyEndpoint, sender: AnyEndpoint, nbytes: int) -> bool:
    """Connect the endpoints, send random bytes, and close both. Return whether the bytes match."""
    sent, received = os.urandom(nbytes), bytearray(nbytes)
    try:
        await asyncio.gather(
            receiver.connect(sender.address, LOOPBACK_CONNECT_S),
            sender.connect(receiver.address, LOOPBACK_CONNECT_S),
        )
        transfers = [
            endpoint.move(
                Messages(endpoint is sender, False, 1, HOST, [memory_of(data, False)[:2]])
            )
            for endpoint, data in ((receiver, received), (sender, sent))
        ]
        for transfer in transfers:
            await transfer
    finally:
        receiver.close()
        sender.close()
    return received == sent
