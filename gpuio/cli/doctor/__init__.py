"""`gpuio doctor`: tells which route bytes take, why not a faster one, and what to change.

It works in two phases. First the *probes* run, each in a process of its own. A probe makes real
calls to a driver or a library, and yields facts. Then each topic's `examine` reads the probes'
results, /sys and /proc, and adds to the `Findings`. This package may import what `gpuio.cli` may.

- _probes.py     lists the probes
- _isolation.py  runs each probe in a process of its own
- _findings.py   the facts and the problems that have been found
- _render.py     prints the findings as text
- _sysfs.py      reads /sys and /proc
- _gpus.py       what the topics of both GPU vendors share
- _loopback.py   what the probes of UCX and libfabric share
- _transfers.py  the probe that reads the user's source

The topics. Most have their `probe` beside their `examine`:

- _nvidia.py, _rocm.py        GPUs
- _storage.py                 the source's file system and drives
- _objects.py                 object storage, the web and the Hub
- _drives.py                  raw NVMe namespaces
- _gds.py                     GPUDirect Storage
- _tls.py                     OpenSSL
- _network.py, _libfabric.py  RDMA, by UCX and by libfabric
- _memory.py                  limits, NUMA nodes and DAX devices
- _verdict.py                 the routes that were taken, and the requirements
"""

import argparse
import math

from gpuio._base.masking import masked
from gpuio._base.options import resolve_options
from gpuio.cli import _arguments, _output
from gpuio.cli.doctor import (
    _drives,
    _gds,
    _isolation,
    _libfabric,
    _memory,
    _network,
    _nvidia,
    _objects,
    _render,
    _rocm,
    _storage,
    _tls,
    _verdict,
)
from gpuio.cli.doctor._findings import Findings, ProbeResults
from gpuio.cli.doctor._probes import PROBES, ProbeArgs

TOPICS = (
    _nvidia,
    _rocm,
    _storage,
    _objects,
    _drives,
    _gds,
    _tls,
    _network,
    _libfabric,
    _memory,
    _verdict,
)
"""They are examined in this order, and each may use the facts of those before it."""


def configure(parser: _arguments.CommandParser) -> None:
    parser.set_help(
        "Tell which path the bytes of PATH take, why not a faster one, and what to change. The "
        "verdict comes from a small real transfer. It changes no setting and leaves no file.",
        {
            "gpuio doctor": "this machine, and this folder",
            "gpuio doctor /data --require gds": "exit with 1 unless GDS works there",
            "gpuio doctor rdma://server/x.bin": "the way to a server",
            "gpuio doctor s3://bucket/": "which identity, and what fails",
            "gpuio doctor --require gpu,rdma --json": "for a cluster's health check",
        },
    )
    add = parser.add_argument
    add(
        "path",
        nargs="?",
        type=_arguments.source,
        default=".",
        metavar="PATH",
        help="a folder, file or URI (default: .)",
    )
    add(
        "--require",
        action="extend",
        type=_requirements,
        default=[],
        metavar="WHAT",
        help=f"{', '.join(_verdict.REQUIREMENTS)}: exit with 1 unless it works",
    )
    add(
        "--timeout",
        type=float,
        default=60.0,
        metavar="SECONDS",
        help="for the trials (default: 60)",
    )
    parser.add_device()
    parser.add_json()


def run(arguments: argparse.Namespace) -> int:
    """Print a line of facts for each topic, the routes that real reads took, and each problem.

    The command needs no root, GPU or extra. Each trial of a driver, a library or PATH runs in a
    process of its own, so a hung mount or a crashing driver is reported too, within `--timeout`.

    The verdict is the `Route` of an ordinary read of up to 1 MiB, into the GPU of `--device`, whose
    bytes are compared. In a folder it reads a temporary file that has no name. If the folder cannot
    be written, it reads one of the first 256 entries. Other sources are only read. In a bucket or a
    repository it reads the folder's largest object, or one from the first few folders below.

    | Line | What counts as a problem |
    |---|---|
    | GPU | A card cannot be used, or fails a small kernel. Only that of `--device` is tried |
    | PCIe | The link is narrow, or the slot is older. An idle GPU's slower link does not count |
    | ROCm | An AMD GPU gives wrong bytes. Or it cannot be used, and no NVIDIA GPU can |
    | Storage | PATH's file system refuses `O_DIRECT`, or io_uring is refused |
    | Sockets | The GPU is on another socket than the drives under PATH's partition, RAID or LVM |
    | Identity, Region, Endpoint, Cache, Proxy | Credentials, a lookup, a listing or a read fail |
    | Raw NVMe | gpuio was built with an SPDK that does not load |
    | GDS | Something keeps the read from GDS. The first error in cuFile's log is shown |
    | Compat | KvikIO's compatibility mode, or cuFile's separate one, is forced on |
    | IOMMU | It is translating, on x86 with GDS installed |
    | TLS | OpenSSL is missing or too old, or its settings forbid a handshake with itself |
    | RDMA, UCX | UCX cannot use a card, or the card cannot reach the GPU |
    | Fabric | gpuio was built with a libfabric that cannot send 1 MiB to itself |
    | Limits | memlock is under 8 MiB, or 1 GiB with RDMA. Or `/dev/shm` is 64 MiB or less |
    | Memory | The user cannot open a DAX device |

    For object storage, the lines say where the credentials come from or who owns the Hub's token,
    where requests go, and which proxy variables are set. No secret is shown.

    `--require` takes these names:

    - `gpu` is met if a kernel ran on the GPU and its bytes came back. On AMD's, a copy is enough.
    - `gds` is met if the read of PATH by `nvme://` took the path `gds`.
    - `rdma` is met if the read of an `rdma://` PATH went over verbs, EFA or Slingshot. For any
      other PATH, UCX must have sent 1 MiB to itself through an RDMA port, and a read into the GPU
      from a machine like this one must be able to go the same way on a trusted network.

    `--json` gives `routes`, `works` for every requirement, `unmet`, and `problems`, each with
    `topic`, `what` and `fix`. The facts are under `gpu`, `rocm`, `storage`, `nvme`, `gds`, `iommu`,
    `tls`, `rdma`, `libfabric`, `limits` and `memory`, and for object storage under `store`. `logs`
    has the last lines that the libraries wrote.
    """
    if not 0 < arguments.timeout < math.inf:
        raise ValueError("--timeout must be a positive number of seconds")
    args = ProbeArgs(arguments.path, resolve_options(device=arguments.device).device)
    with _output.progress_bar("Trying"):
        results = _isolation.run(PROBES, args, arguments.timeout)
    findings = examine(args, results)
    required = {name: findings.obstacles[name] for name in arguments.require}
    if arguments.json:
        _output.print_json(findings.as_json(required))
    else:
        _render.show(findings, required)
    return 1 if any(required.values()) else 0


def examine(args: ProbeArgs, results: ProbeResults) -> Findings:
    findings = Findings(masked(args.source), results)
    for topic in TOPICS:
        topic.examine(findings)
    return findings


def _requirements(text: str) -> list[str]:
    names = text.lower().split(",")
    if unknown := [name for name in names if name not in _verdict.REQUIREMENTS]:
        known = ", ".join(_verdict.REQUIREMENTS)
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {known}")
    return names
