"""`gpuio.serve`: exports a folder and named regions to rdma:// clients.

- _server.py    `serve` itself: starting and draining
- _acceptor.py      taking connections, and their limits
- _state.py      what all clients share
- _exports.py   which source a client's name stands for, if any
- _client.py    one client's session: its requests and its handles
- _client_handle.py    a handle, and the context's requests on it
- _tcp_handler.py      reads and writes on a TCP data connection
- _fabric_handler.py      reads and writes over a link, by UCX or libfabric
- _buffers.py   the memory that bytes pass through, and its bound
- _socket_io.py      threads that move that memory to and from sockets

The frames, the handshake and the links themselves are in `gpuio.transports.remote`.
"""

from gpuio.server._server import Server, serve

__all__ = ["Server", "serve"]

Server.__module__ = serve.__module__ = "gpuio"
