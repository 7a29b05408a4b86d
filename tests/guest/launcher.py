"""Runs tests in a QEMU guest, on a real kernel with emulated devices.

The guest sees this machine's files, though it cannot change them, so it runs the very interpreter
and checkout that launched it. It needs neither KVM nor a network.
"""

import dataclasses
import fcntl
import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / "build/guest"
KERNEL_PACKAGE = "linux-image-6.12-amd64"
IN_GUEST = "GPUIO_TEST_IN_GUEST"
JOB_FOLDER = "/run/job"
"""The guest's path for the one folder that it can write to and the host can read."""
ADDRESS = "192.0.2.1"
"""The address of a dummy network interface in the guest, which leads nowhere."""
PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"

# /tmp stays the host's, since the checkout or the interpreter may be in it. Yet UCXX writes there,
# whatever TMPDIR says, so the host's files get an overlay in memory.
INIT = """\
#!/busybox sh
trap '/busybox poweroff -f' EXIT
set -e
/busybox mkdir /bin /host /lower /changes
/busybox --install -s /bin
stty -onlcr
for module in /modules/*; do insmod $module; done
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $options,ro,cache=loose root /lower
mount -t tmpfs changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/lower,upperdir=/changes/upper,workdir=/changes/work root /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs dev /host/dev
mount -t tmpfs run /host/run
mkdir /host/dev/shm /host/run/tmp /host{job}
mount -t tmpfs shm /host/dev/shm
mount -t 9p -o $options job /host{job}
chroot /host /bin/sh -e {job}/script
stty onlcr  # This waits for the console to drain.
"""


class GuestError(Exception):
    """The guest could not run its tests, so they neither passed nor failed."""


@dataclasses.dataclass(frozen=True)
class Guest:
    tests: Sequence[str]
    """Paths from the root of the checkout."""
    memory: str = "2G"
    qemu_arguments: Sequence[str] = ()
    """QEMU runs in a fresh folder, so a relative path names a scratch file."""
    kernel_arguments: Sequence[str] = ()
    modules: Sequence[str] = ()
    conda_package: str | None = None
    """A package of conda-forge, whose libraries the guest loads in preference to any others."""
    setup: Sequence[str] = ()
    """Lines for the shell that then starts pytest. One that fails ends the run."""
    on_one_core: bool = False
    """Whether to confine QEMU to one core, so that its devices never run beside its CPU."""
    seconds: int = 600


def run(guest: Guest, pytest_arguments: Sequence[str] = ()) -> int:
    """Run a guest's tests, showing its console. Return pytest's exit status."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:  # Several guests may be starting at once.
        fcntl.flock(lock, fcntl.LOCK_EX)
        kernel = _fetch_kernel()
        if guest.conda_package:
            _fetch_from_conda(guest.conda_package)
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="job-") as folder:
        job = Path(folder)
        _build_initrd(kernel, job / "initrd")
        (job / "script").write_text(_script(guest, kernel, pytest_arguments))
        _boot(guest, kernel, job)
        return _pytest_status(job)


def _fetch_kernel() -> Path:
    """Return the folder of the unpacked kernel. The folder gets that name only once it is whole."""
    kernel = CACHE / KERNEL_PACKAGE
    if kernel.exists():
        return kernel
    found = re.search(r"Depends: (linux-image-(\S+))", _call("apt-cache", "depends", kernel.name))
    if not found:
        raise GuestError(f"apt knows of no kernel behind {KERNEL_PACKAGE}: run apt-get update")
    package, release = found.groups()
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="download-") as folder:
        unpacked = Path(folder, "unpacked")
        _call("apt-get", "download", package, cwd=folder)
        _call("dpkg", "-x", *Path(folder).glob("*.deb"), unpacked)
        _call("depmod", "-b", unpacked, release)
        unpacked.rename(kernel)
    return kernel


def _fetch_from_conda(package: str) -> None:
    """Install a package, unless a marker file says that this was done.

    The installed files contain the folder's path, so it cannot be renamed into place.
    """
    prefix = _prefix_of(package)
    marker = prefix / "installed-at"
    if marker.exists() and marker.read_text() == str(prefix):
        return
    if not shutil.which("micromamba", path=PATH):
        raise GuestError(f"it needs conda-forge's {package}: put micromamba on PATH to fetch that")
    shutil.rmtree(prefix, ignore_errors=True)
    channel = ["--override-channels", "--channel=conda-forge"]
    _call("micromamba", "create", "--yes", "--prefix", prefix, *channel, package)
    marker.write_text(str(prefix))


def _prefix_of(package: str) -> Path:
    return CACHE / package.replace("=", "-")


def _image_of(kernel: Path) -> Path:
    return next(kernel.glob("boot/vmlinuz-*"))


def _modprobe(kernel: Path) -> list[str]:
    """Return a modprobe command that ignores this machine's settings and its kernel."""
    release = _image_of(kernel).name.removeprefix("vmlinuz-")
    return ["modprobe", "-C", "/dev/null", "-d", str(kernel), "-S", release, "-a"]


def _build_initrd(kernel: Path, initrd: Path) -> None:
    """Build an initrd with just enough to mount this machine's root, which has the rest."""
    (tree := initrd.with_suffix(".tree")).mkdir()
    shutil.copy(_program("busybox"), tree)
    (tree / "init").write_text(INIT.format(job=JOB_FOLDER))
    (tree / "init").chmod(0o755)
    (tree / "modules").mkdir()
    needed = _call(*_modprobe(kernel), "--show-depends", "9pnet_virtio", "9p", "overlay")
    for number, name in enumerate(dict.fromkeys(re.findall(r"^insmod (.+\.xz)", needed, re.M))):
        module = Path(name)
        content = lzma.decompress(module.read_bytes())
        (tree / f"modules/{number:02}-{module.stem}").write_bytes(content)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    _call("cpio", "--create", "--format=newc", "--owner=0:0", "-O", initrd, cwd=tree, input=names)


def _script(guest: Guest, kernel: Path, pytest_arguments: Sequence[str]) -> str:
    environment = {"PATH": PATH, "TMPDIR": "/run/tmp", "LANG": "C.UTF-8", IN_GUEST: "1"}
    if guest.conda_package:
        environment["LD_LIBRARY_PATH"] = str(_prefix_of(guest.conda_package) / "lib")
    pytest = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--color=no"]
    pytest += [f"--junitxml={JOB_FOLDER}/report.xml", *guest.tests, *pytest_arguments]
    lines = [
        shlex.join(["export", *map("=".join, environment.items())]),
        shlex.join(["cd", str(ROOT)]),
        "uname -sr",
        shlex.join([*_modprobe(kernel), *guest.modules]) if guest.modules else "",
        *guest.setup,
        "set +e",
        shlex.join(pytest),
        f"echo $? > {JOB_FOLDER}/status",
    ]
    return "\n".join(lines) + "\n"


def _boot(guest: Guest, kernel: Path, job: Path) -> None:
    # With -no-reboot, panic=-1 makes a panic end QEMU.
    kernel_arguments = ["console=ttyS0", "quiet", "panic=-1", *guest.kernel_arguments]
    command = [
        _program("qemu-system-x86_64"),
        *("-accel", "tcg", "-cpu", "max", "-machine", "q35", "-m", guest.memory),
        *("-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"),
        *("-kernel", _image_of(kernel), "-initrd", "initrd", "-append", " ".join(kernel_arguments)),
        *("-virtfs", "local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap"),
        *("-virtfs", "local,path=.,mount_tag=job,security_model=none"),
        *guest.qemu_arguments,
    ]
    if guest.on_one_core:
        command = [_program("taskset"), "-c", str(max(os.sched_getaffinity(0))), *command]
    try:
        done = subprocess.run(command, cwd=job, stdin=subprocess.DEVNULL, timeout=guest.seconds)
    except subprocess.TimeoutExpired:
        raise GuestError(f"the guest was still running after {guest.seconds} s") from None
    if done.returncode:
        raise GuestError(f"QEMU ended with status {done.returncode}")


def _pytest_status(job: Path) -> int:
    if not (job / "status").exists():
        raise GuestError("the guest did not boot, failed in its set-up or crashed: see above")
    if status := int((job / "status").read_text()):
        return status
    report = job / "report.xml"
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    if not any(case.find("skipped") is None for case in cases):
        raise GuestError("no test ran in the guest")
    return 0


def _program(name: str) -> str:
    if path := shutil.which(name, path=PATH):
        return path
    raise GuestError(f"{name} is not installed: .ci/run lists the packages that a guest needs")


def _call(name: str, *arguments: object, **options) -> str:
    command = [_program(name), *map(str, arguments)]
    environment = {**os.environ, "LC_ALL": "C"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    if done.returncode:
        raise GuestError(f"{shlex.join(command)} failed: {done.stderr.strip()}")
    return done.stdout
