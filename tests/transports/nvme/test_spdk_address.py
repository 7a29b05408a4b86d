"""The parsing of driver=spdk, and its error where SPDK is missing. These need no SPDK."""

import pytest

import gpuio
from gpuio._base.source import parse
from gpuio.transports.nvme.spdk import _address
from tests.support import blank, run_python

TCP = "trtype=tcp&traddr=127.0.0.1&subnqn=nqn.x"


@pytest.mark.parametrize(
    ("options", "transport_id"),
    [
        ("traddr=5E:00.0", "trtype:PCIE traddr:0000:5e:00.0"),
        (TCP, "trtype:TCP adrfam:IPV4 traddr:127.0.0.1 trsvcid:4420 subnqn:nqn.x"),
        (
            "trtype=RDMA&traddr=::1&trsvcid=9&subnqn=a:b",
            "trtype:RDMA adrfam:IPV6 traddr:::1 trsvcid:9 subnqn:a:b",
        ),
    ],
)
def test_the_options_become_a_transport_id_with_the_usual_defaults(options, transport_id):
    address, nsid = _address.parse(parse(f"nvme:///7?driver=spdk&{options}"))
    assert (address.transport_id, nsid) == (transport_id, 7)


@pytest.mark.parametrize(
    ("uri", "why"),
    [
        (f"nvme:///1?driver=xnvme&{TCP}", "unknown driver 'xnvme'"),
        *((f"nvme://{x}?driver=spdk&{TCP}", "a number from 1") for x in ("/0", "/x", "1", "/٣")),
        (f"nvme:///4294967295?driver=spdk&{TCP}", "a number from 1"),
        ("nvme:///1?driver=spdk", "traddr is missing"),
        ("nvme:///1?driver=spdk&traddr=127.0.0.1", "no PCI address"),
        ("nvme:///1?driver=spdk&traddr=127.0.0.1&trtype=tcp", "subnqn is missing"),
        (f"nvme:///1?driver=spdk&{TCP}+trsvcid:1", "no space"),
        (f"nvme:///1?driver=spdk&{TCP}{'x' * 223}", "up to 223"),
        (f"nvme:///1?driver=spdk&{TCP.replace('nqn.x', _address.DISCOVERY_NQN)}", "discovery"),
        (f"nvme:///1?driver=spdk&{TCP}&port=1", "unknown option 'port'"),
    ],
)
def test_a_malformed_uri_is_refused_at_the_call(uri, why):
    with gpuio.Context() as ctx, pytest.raises(ValueError, match=why):
        ctx.read(uri, blank(1))


def test_where_it_was_not_built_the_error_says_what_to_install():
    program = """
        import sys, gpuio
        sys.modules["gpuio.transports.nvme.spdk._binding"] = None
        with gpuio.Context() as ctx:
            try:
                ctx.stat("nvme:///1?driver=spdk&traddr=ffff:ff:1f.7")
            except gpuio.UnavailableError as error:
                print(error)
    """
    assert "built without SPDK: install that" in run_python(program)
