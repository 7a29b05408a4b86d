"""An HTTP server of the tests' own, which injects faults.

It stands in front of a real server, or else serves `objects` by itself. It passes every header on
as it came, `Host` included, so a signature that was made for its address stays valid.

    proxy.inject(status(503, {"Retry-After": "1"}), times=2, when=lambda seen: seen.method == "PUT")

A fault is a function of the `Seen` request and of `forward`, which gets the real `Reply`. It
returns the reply to send.
"""

import contextlib
import dataclasses
import hashlib
import http.client
import http.server
import math
import re
import socket
import ssl
import struct
import threading
from urllib.parse import urlsplit

LONG_AGO = "Sun, 06 Nov 1994 08:49:37 GMT"


@dataclasses.dataclass
class Seen:
    """A request. The names of its headers are in lower case."""

    method: str
    target: str
    headers: dict
    body: bytes
    connection: int
    """The client's port."""

    @property
    def range(self):
        """The first and the last offset that it asks for, or None."""
        found = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
        return found and (int(found[1]), int(found[2]))


@dataclasses.dataclass
class Reply:
    """A response. The names of its headers are in lower case. Content-Length is added if it lacks
    both that and Transfer-Encoding."""

    status: int
    headers: dict = dataclasses.field(default_factory=dict)
    body: bytes = b""
    sent_bytes: int | None = None
    """Only this much of the body is sent at first. With -1, not even the head is."""
    then: object = "close"
    """What follows that: "close", "reset", "stall", or an Event after which the rest is sent."""


def status(code, headers=(), body=b""):
    """Answer by this status, without asking the real server."""
    return lambda *_: Reply(code, {k.lower(): v for k, v in dict(headers).items()}, body)


def cut(after=-1, then="close"):
    """Let the real server do the work, and send only this much of its body. See `Reply`."""
    return lambda _, forward: dataclasses.replace(forward(), sent_bytes=after, then=then)


def drop(then="reset"):
    """Neither ask the real server nor answer."""
    return lambda *_: Reply(0, sent_bytes=-1, then=then)


def with_headers(**changes):
    """Change headers of the real reply. "_" stands for "-" in a name, and None removes one."""

    def fault(_, forward):
        reply = forward()
        merged = reply.headers | {k.replace("_", "-"): v for k, v in changes.items()}
        return dataclasses.replace(
            reply, headers={k: v for k, v in merged.items() if v is not None}
        )

    return fault


def without_request_headers(*names):
    """Hide headers, such as "range", from the real server."""

    def fault(seen, forward):
        headers = {k: v for k, v in seen.headers.items() if k not in names}
        return forward(dataclasses.replace(seen, headers=headers))

    return fault


class FaultProxy:
    """Listens at `url`. `upstream` is the URL of a real server, without TLS.

    Given the files of a `certificate` and its key, it speaks https itself.
    """

    def __init__(self, upstream=None, certificate=None):
        self.upstream = upstream
        self.objects = {}
        """Without an upstream: the bytes of each path."""
        self.seen = []
        self.closing = threading.Event()
        self._rules, self._etags, self._lock = [], {}, threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.tls = certificate and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if self.tls:
            self.tls.load_cert_chain(*certificate)
            self.url = self.url.replace("http", "https")
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def put(self, path, data):
        """Serve these bytes at a path such as "/a", and return their URL."""
        self.objects[path] = bytes(data)
        return self.url + path

    def inject(self, fault, times=1, when=lambda seen: True):
        """Apply a fault to the next requests that `when` accepts. `times=None` is for ever.

        If several apply to one request, the earliest is outermost: its `forward` is the next.
        """
        self._rules.append([fault, math.inf if times is None else times, when])

    def heal(self):
        self._rules = []

    def answer(self, seen):
        with self._lock:
            self.seen.append(seen)
            rules = list(self._rules)
        return self._apply(rules, seen)

    def _apply(self, rules, seen):
        for index, rule in enumerate(rules):
            with self._lock:
                applies = rule[1] > 0 and rule[2](seen)
                rule[1] -= bool(applies)
            if applies:
                rest = rules[index + 1 :]
                return rule[0](seen, lambda other=seen, rest=rest: self._apply(rest, other))
        return self._forward(seen) if self.upstream else self._serve(seen)

    def _forward(self, seen):
        connection = http.client.HTTPConnection(urlsplit(self.upstream).netloc, timeout=60)
        with contextlib.closing(connection):
            connection.putrequest(seen.method, seen.target, True, True)
            for name, value in seen.headers.items():
                connection.putheader(name, value)
            connection.endheaders(seen.body)
            response = connection.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            for name in ("connection", "transfer-encoding"):
                headers.pop(name, None)
            return Reply(response.status, headers, response.read())

    def _serve(self, seen):
        """Answer as S3 does."""
        data = self.objects.get(urlsplit(seen.target).path)
        if data is None:
            return Reply(404)
        with self._lock:
            if data not in self._etags:
                self._etags[data] = f'"{hashlib.md5(data).hexdigest()}"'
        headers = {"etag": self._etags[data], "last-modified": LONG_AGO}
        if seen.headers.get("if-match", headers["etag"]) != headers["etag"]:
            return Reply(412)
        if not seen.range:
            return Reply(200, headers, data)
        first, last = seen.range[0], min(seen.range[1], len(data) - 1)
        if first >= len(data):
            return Reply(416)
        headers["content-range"] = f"bytes {first}-{last}/{len(data)}"
        return Reply(206, headers, memoryview(data)[first : last + 1])


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 1024
    block_on_close = False

    def finish_request(self, request, address):
        with contextlib.suppress(ssl.SSLError, ConnectionError):
            tls = self.proxy.tls
            with tls.wrap_socket(request, server_side=True) if tls else request as connection:
                super().finish_request(connection, address)

    def server_bind(self):  # The base class would look up this machine's name.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        length = int(headers.get("content-length", 0))
        body = self.rfile.read(length)
        proxy = self.server.proxy
        if len(body) < length or proxy.closing.is_set():
            self.close_connection = True
            return
        target = self.requestline.split()[1]  # `self.path` has lost any second slash at its start.
        reply = proxy.answer(Seen(self.command, target, headers, body, self.client_address[1]))

        fields = dict(reply.headers)
        if "transfer-encoding" not in fields:
            fields.setdefault("content-length", len(reply.body))
        lines = [f"HTTP/1.1 {reply.status} {http.client.responses.get(reply.status, '')}"]
        lines += [f"{name}: {value}" for name, value in fields.items()]
        head = "\r\n".join([*lines, "", ""]).encode("latin-1")
        whole = head + (b"" if self.command == "HEAD" else reply.body)
        if reply.sent_bytes is None:
            self.wfile.write(whole)
            return
        count = 0 if reply.sent_bytes < 0 else len(head) + reply.sent_bytes
        self.wfile.write(whole[:count])
        if isinstance(reply.then, threading.Event):
            while not reply.then.wait(0.05) and not proxy.closing.is_set():
                pass
            self.wfile.write(whole[count:])
            return
        self.close_connection = True
        if reply.then == "stall":
            proxy.closing.wait()
        elif reply.then == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_PATCH = do_CONNECT = respond
