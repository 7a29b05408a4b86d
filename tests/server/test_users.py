"""Without a token, a server and its clients are one user's."""

import asyncio
import contextlib
import errno
import os
import socket
import subprocess
import sys

import pytest

import gpuio
from gpuio.transports.remote import handshake, users, wire
from gpuio.transports.remote.wire import Frame, Kind
from tests.remote import ServerProcess
from tests.support import ROOT, blank

OTHER_USER = 54321
HOSTS = {"ipv4": "127.0.0.1", "ipv6": "::1"}

LISTS = """
import os, sys, gpuio, gpuio.transports.remote
with gpuio.Context(blocking=True) as ctx:
    ctx.list(sys.argv[1])  # This loads the modules, which the other user may be unable to read.
os.setuid(int(sys.argv[2]))
with gpuio.Context(blocking=True) as ctx:
    try:
        print(ctx.list(sys.argv[1]))
    except PermissionError as error:
        print(error)
"""
SENDS_AND_LEAVES = """
import os, socket, sys
frames = sys.stdin.buffer.read()
os.setuid(int(sys.argv[2]))
with socket.socket() as sock:
    sock.connect(("127.0.0.1", int(sys.argv[1])))
    sock.sendall(frames)
"""
SERVES_ANYONE = """
import os, sys, gpuio
from gpuio.transports.remote import handshake
handshake.is_own_user = lambda sock: True
with gpuio.Context(blocking=True) as ctx, gpuio.serve(ctx, "/", host=sys.argv[1]) as server:
    ctx.stat(server.url)
    os.setuid(int(sys.argv[2]))
    print(server.url, flush=True)
    sys.stdin.read()
"""


@pytest.fixture(params=HOSTS.values(), ids=HOSTS)
def host(request):
    if request.param == "::1":
        skip_without_ipv6()
    return request.param


def skip_without_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6 on loopback")


def unsupported(*_):
    raise OSError(errno.EPROTONOSUPPORT, "Protocol not supported")


@pytest.fixture(params=["netlink", "proc"])
def lookup(request, monkeypatch):
    if request.param == "proc":
        monkeypatch.setattr(users, "_query_netlink", unsupported)


@contextlib.contextmanager
def connected(host, connect_to=None):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with (
        socket.create_server((host, 0), family=family) as listener,
        socket.create_connection((connect_to or host, listener.getsockname()[1])) as client,
        listener.accept()[0] as accepted,
    ):
        yield client, accepted


def test_both_ends_of_a_connection_know_their_own_user(host, lookup, monkeypatch):
    with connected(host) as ends:
        assert all(map(users.is_own_user, ends))
        monkeypatch.setattr(os, "geteuid", lambda: OTHER_USER)
        assert not any(map(users.is_own_user, ends))


def test_an_ipv6_socket_is_known_at_an_ipv4_address(lookup):
    skip_without_ipv6()
    with connected("127.0.0.1", connect_to="::ffff:127.0.0.1") as ends:
        assert all(map(users.is_own_user, ends))


def test_a_closed_socket_is_nobody_s_though_the_kernel_calls_it_root_s(host, lookup, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    with connected(host) as (client, accepted):
        client.close()
        with pytest.raises(ConnectionResetError):
            users.is_own_user(accepted)


async def test_another_user_gets_no_session_and_so_no_link(ctx, server, path, via, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: OTHER_USER)
    with pytest.raises(PermissionError, match="serves only its own user"):
        await ctx.read(f"{server.url}/{path.name}?{via}", blank(9))


async def test_a_client_whose_user_cannot_be_learnt_is_refused(ctx, server, monkeypatch):
    monkeypatch.setattr(users, "_query_netlink", unsupported)
    monkeypatch.setattr(users, "_search_proc", unsupported)
    with pytest.raises(PermissionError, match="serves only its own user"):
        await ctx.list(server.url)


async def test_a_client_refuses_a_server_that_is_not_its_user_s(ctx, remote, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: OTHER_USER)
    with pytest.raises(PermissionError, match="not known to be this user's"):
        await ctx.write(f"{remote}/x", b"private")
    assert not os.listdir(tmp_path)


async def list_as_the_other_user(url, **environment):
    done = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-c", LISTS, url, str(OTHER_USER)],
        env={**os.environ, **environment},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.system
async def test_a_server_without_a_token_refuses_another_user(ctx, path, host, lookup):
    async with gpuio.serve(ctx, path.parent, host=host) as server:
        assert "serves only its own user" in await list_as_the_other_user(server.url)


@pytest.mark.system
async def test_a_server_with_a_token_serves_another_user_who_has_it(ctx, path, host):
    async with gpuio.serve(ctx, path.parent, host=host, token="shared") as server:
        assert path.name in await list_as_the_other_user(server.url, GPUIO_TOKEN="shared")


@pytest.mark.system
async def test_a_user_who_has_left_is_not_taken_for_root(ctx, server, path):
    frames = [
        Frame(Kind.PROOF, body=bytes(handshake.PROOF_BYTES) + handshake.NEW_SESSION),
        Frame(Kind.REMOVE, id=1, body=wire.encode_names(path.name)),
    ]
    sent = handshake.greeting() + b"".join(frame.encode() for frame in frames)
    # This holds up the server's loop, so the client has gone before it is looked at.
    arguments = [sys.executable, "-c", SENDS_AND_LEAVES, str(server.port), str(OTHER_USER)]
    subprocess.run(arguments, input=sent, check=True)
    assert await ctx.list(server.url) == [path.name]


@pytest.mark.system
async def test_a_client_without_a_token_refuses_another_user_s_server(ctx, host, lookup):
    server = ServerProcess(host, OTHER_USER, program=SERVES_ANYONE)
    with server, pytest.raises(PermissionError, match="not known to be this user's"):
        await ctx.stat(server.url)


@pytest.mark.system
def test_in_a_user_namespace_the_number_of_all_outsiders_is_nobody_s():
    program = """
import socket
from gpuio.transports.remote import users
listener = socket.create_server(("127.0.0.1", 0))
client = socket.create_connection(listener.getsockname())
print(users.is_own_user(listener.accept()[0]))
"""
    command = ["unshare", "--user", sys.executable, "-c", program]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "False\n"
