"""The rdma:// transport: a client for the files and regions that `gpuio.serve` exports.

A client has one *session* with each server. A session is a *control connection*, which carries
requests about names and handles, and one or more data paths for the bytes of reads and writes.
Those are TCP *data connections*, or a *link* between two UCX or libfabric *endpoints*.
docs/protocol.md describes what is sent. Sessions and links live on a thread of the transport's own,
so they go on while the application's loop is busy. That thread does each TLS handshake, and then
hands the `TlsStream` to the native engine's workers with the socket.

This package may import the transport protocol, `engine`, `device`, `_runtime` and `_base`, and no
other transport.

The client and `gpuio.server` both use these files:

- addresses.py          parses hosts, ports and IP addresses
- wire.py               the frames and their limits
- connection.py         sends and receives frames on one socket
- security.py           what each end demands of a connection
- tls.py                finds OpenSSL, and derives TLS's key from the token
- handshake.py          checks the version, starts TLS, and authenticates both sides
- users.py              finds the user at the other end of a local connection
- endpoint.py           the base class of the UCX and libfabric endpoints
- backends.py           opens an endpoint with either library
- ucx.py                the UCX endpoint
- _ucxx.py              loads and configures UCXX
- libfabric/            the libfabric endpoint, and its C binding
- _libfabric_build.py   tells whether that binding was built
- hardware.py           finds this machine's RDMA devices
- loops.py              an event loop on its own thread, and futures that outlast a cancel

These are the client, from the top down:

- _transport.py         the `Transport`: checks URIs, and has a thread import the files below
- _route_options.py     the options by which a URI asks for a data path
- _client.py            a context's servers, to which it passes the transport's calls
- _oneshot_read.py      a small read by name, in one round trip
- _file.py              the `File`: sends each slice down its data path
- _router.py            chooses that path, and says why it is not a faster one
- _tcp.py               moves slices on data connections, with the native engine
- _recheck.py           detects a truncation that overtook such a read
- _fabric_engine.py     moves slices over a link
- _bounce.py            bounce buffers, for memory that a link cannot use
- _peer.py              one server, across reconnections
- _session.py           one session: its connections and its heartbeat
- _pending_requests.py  the requests that await a reply on a control connection
- _rpc.py               a cancellable call from the context to the transport's thread
"""

from gpuio.transports.remote._transport import SHARED_MODULES, RemoteTransport

__all__ = ["SHARED_MODULES", "RemoteTransport"]
