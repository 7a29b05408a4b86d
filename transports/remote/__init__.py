"""rdma://: the files and regions that `gpuio serve` exports.

Both ends use these:

- wire.py         the frames and their limits; docs/protocol.md describes them
- connection.py   frames on one socket
- handshake.py    versions, and the proof of a token
- endpoint.py         messages between two buffers: what UCX and libfabric are both made to offer
- backends.py     how either is opened; libfabric's link is in `gpuio.transports.remote.libfabric`
- ucx.py          the link by UCXX
- _ucxx.py        the loading of that
- hardware.py     what this machine has for RDMA
- loops.py        an event loop on a thread of its own

And these are the client:

- _transport.py   names
- _peer.py        a server, across its restarts
- _session.py     one authenticated connection to it, its heartbeat and its lanes
- _pending_calls.py    a request on that connection
- _rpc.py    a call of the context's, on its way to that connection
- _file.py        an open object
- _oneshot_read.py      a small read by name, in one round trip
- _router.py      which data path a transfer takes, and why not a faster one
- _tcp.py         slices on the lanes, which the native engine works
- _fabric_engine.py       slices over a link
- _bounce.py      host memory in place of a buffer that a link cannot have
"""

from gpuio.transports.remote._transport import RemoteTransport

__all__ = ["RemoteTransport"]
