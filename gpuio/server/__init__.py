"""`gpuio.serve`: exports a folder and named regions to rdma:// clients.

The server is asyncio code that turns each client's frames into requests of a context. It may import
`_api`, the core's `__init__`, and the layers below those. The frames, the handshake and the
endpoints are in `gpuio.transports.remote`, whose `__init__` also explains sessions and links.

It uses the core's `OpenFile` for three things that a public handle cannot do: opening a path that
is confined to a root, reading into a socket, and giving a region's own memory to a link. A slow
client holds no thread, because it is the loop that waits for its socket.

- _server.py          `serve` and `Server`: listening and draining
- _acceptor.py        accepts and authenticates connections, and limits their number
- _client.py          serves one client's control connection
- _tcp_handler.py     serves reads and writes on a data connection
- _fabric_handler.py  serves reads and writes over a link
- _client_handle.py   a file or region that a client has open
- _rewriting.py       lets such a handle replace a region's contents
- _requests.py        turns a frame into a request's keywords, and a failure into an errno
- _state.py           what all clients share
- _exports.py         maps a client's name to a source, or refuses it
- _buffers.py         the bounded pool of buffers that bytes pass through
- _socket_io.py       threads that copy those buffers to and from sockets
"""

from gpuio.server._server import Server, serve

__all__ = ["Server", "serve"]

Server.__module__ = serve.__module__ = "gpuio"
