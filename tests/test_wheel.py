"""Each form of gpuio, installed into an environment of its own, and used outside the checkout.

`make wheel` has put the wheel and the sdist in dist/.
"""

import functools
import http.server
import json
import os
import platform
import shutil
import ssl
import subprocess
import sys
import threading
import zipfile
import zlib

import pytest

from tests.capi.programs import run
from tests.support import ROOT

pytestmark = [pytest.mark.wheel, pytest.mark.timeout(900)]

# The tests that use the fixture `environment` run in one worker, so that it is made only once.
in_the_environment = pytest.mark.xdist_group("environment")

PIP = '"an environment/bin/python" -m pip --quiet --disable-pip-version-check'
SYSROOT = ROOT / f"build/manylinux/{platform.machine()}-conda-linux-gnu/sysroot"

# conda's Python is built against old system headers, so it lacks the newer constants and calls.
# This program prints those that gpuio uses.
NAMES_THAT_THE_PYTHON_LACKS = r"""
import pathlib, re, gpuio
source = "".join(file.read_text() for file in pathlib.Path(*gpuio.__path__).rglob("*.py"))
modules = "errno|fcntl|mmap|os|resource|select|signal|socket"
used = re.findall(rf"(?<![\w.])({modules})\.(?!py\b)(\w+)", source)
print(sorted({pair for pair in used if not hasattr(__import__(pair[0]), pair[1])}))
"""

HAS_A_SHARED_LIBRARY = """
import glob, sysconfig
print(bool(glob.glob(sysconfig.get_config_var("LIBDIR") + "/libpython3.*.so.1.0")))
"""

JOIN_THIS_PYTHON = """
import ctypes, gpuio.capi
library, context = ctypes.CDLL(gpuio.capi.LIBRARY), ctypes.c_void_p()
print(library.gpuio_init(ctypes.byref(context), None), library.gpuio_finalize(context))
"""

READ_WITHOUT_THE_SYSTEMS_LIBCURL = """
import sys, zlib, gpuio
from gpuio.transports.objects import _libcurl
_libcurl.SYSTEM_NAMES = ("libcurl-that-is-missing.so",)
with gpuio.Context() as ctx:
    ctx.read(sys.argv[1], buffer := bytearray(int(sys.argv[2])))
print(zlib.crc32(buffer))
"""

READ_THROUGH_LIBFABRIC = """
import os, sys, zlib, gpuio
folder, name = os.path.split(sys.argv[1])
with gpuio.Context() as ctx, gpuio.serve(ctx, folder) as server:
    buffer = bytearray(os.path.getsize(sys.argv[1]))
    try:
        ctx.read(f"{server.url}/{name}?via=libfabric&fallback=false", buffer)
        print(zlib.crc32(buffer))
    except gpuio.UnavailableError as error:
        print(error)
"""


def shell(command, folder, status=0, **environment):
    """Run a script, and return its output."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        [shutil.which("bash"), "-euc", command],
        cwd=folder,
        env=inherited | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def built(pattern):
    if not (found := list(ROOT.glob(f"dist/{pattern}"))):
        pytest.skip("needs the wheel: run make test-wheel")
    return found[0]


def files_of_the_tree():
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return [name for name in names if os.path.lexists(ROOT / name)]


def from_conda_forge(package, folder):
    if not shutil.which("micromamba"):
        pytest.skip(f"needs micromamba, to fetch {package}")
    create = "micromamba create --quiet --yes --override-channels --channel=conda-forge"
    shell(f"{create} --prefix ./conda {package}", folder)
    return folder / "conda"


def install(what, folder, python, **environment):
    """Install into a new virtual environment, and return that environment's bin folder."""
    script = f'"$PYTHON" -m venv "an environment" && {PIP} install --no-compile "$WHAT"'
    shell(script, folder, PYTHON=python, WHAT=what, **environment)
    return folder / "an environment/bin"


def install_with_no_compiler(folder, python):
    return install(built("*.whl"), folder, python, PATH="/nowhere", PIP_ONLY_BINARY=":all:")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return install_with_no_compiler(tmp_path_factory.mktemp("wheel"), sys.executable)


@pytest.fixture
def https(tmp_path, path):
    """Yield the URL of `path` on a server of our own, and the file of its certificate."""
    script = """
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 \
            -subj /CN=tests -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem
    """
    shell(script, tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=path.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"https://127.0.0.1:{server.server_port}/{path.name}", tmp_path / "cert.pem"
        server.shutdown()


@pytest.fixture
def examples(tmp_path):
    return shutil.copytree(ROOT / "examples/c", tmp_path / "examples")


@pytest.fixture
def expect_the_main_job(path, content, https, examples):
    def expect(programs):
        python = programs / "python"
        output = run(python, ROOT / "examples/read_file.py", path)
        assert output.endswith("Every byte matches the file.")
        output = run(python, ROOT / "examples/together.py")
        assert output.endswith("All 16 layers came from the server.")
        assert "Verdict" in run(programs / "gpuio", "doctor", path.parent)
        assert run(python, "-c", NAMES_THAT_THE_PYTHON_LACKS) == "[]"

        url, certificate = https
        command = python, "-c", READ_WITHOUT_THE_SYSTEMS_LIBCURL, url, str(content.size)
        assert run(*command, SSL_CERT_FILE=str(certificate)) == str(zlib.crc32(content))

        script = 'eval "cc checksum.c $("$GPUIO" config) -o checksum"'
        shell(script, examples, GPUIO=programs / "gpuio")
        assert run(python, "-c", JOIN_THIS_PYTHON) == "0 0"
        # From 3.15 on, conda's Python comes without its shared library.
        if run(python, "-c", HAS_A_SHARED_LIBRARY) == "True":
            assert run(examples / "checksum", path).endswith(f"whose sum is {content.sum()}")
        else:
            assert "install libpython3." in run(examples / "checksum", path, status=1)

    return expect


def test_the_wheel_is_for_glibc_2_28_and_has_every_file(tmp_path):
    wheel = built("*.whl")
    assert wheel.name.endswith(f"-cp311-abi3-manylinux_2_28_{platform.machine()}.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)

    def installed_name(name):
        return f"gpuio/{name}" if name.startswith("transports/") else name

    wanted = [
        installed_name(name).replace("gpuio/testing/pytest_gpuio/", "pytest_gpuio/")
        for name in files_of_the_tree()
        if name.startswith(("gpuio/", "transports/"))
        if "/csrc/" not in name and not name.endswith(".cu")
    ]
    assert [name for name in wanted if not (tmp_path / name).exists()] == []
    libraries = list(tmp_path.rglob("*.so"))
    assert libraries and b"PATH)" not in subprocess.check_output(["readelf", "-d", *libraries])


@in_the_environment
def test_the_wheel_does_the_main_job_on_this_python(environment, expect_the_main_job):
    expect_the_main_job(environment)


@pytest.mark.parametrize("version", ["3.12", "3.13", "3.14", "3.15"])
def test_the_wheel_does_the_main_job_on_each_later_python(tmp_path, expect_the_main_job, version):
    python = from_conda_forge(f"python={version}", tmp_path) / "bin/python"
    expect_the_main_job(install_with_no_compiler(tmp_path, python))


@in_the_environment
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the wheel's toolchain has Python 3.11")
def test_the_wheel_does_the_main_job_on_glibc_2_28(environment, path):
    (loader,) = SYSROOT.glob("lib64/ld-linux-*")
    toolchain = ROOT / "build/manylinux"
    libraries = f"{SYSROOT}/lib64:{toolchain}/lib"
    python = loader, "--library-path", libraries, toolchain / "bin/python"
    assert run(*python, "-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))") == "glibc 2.28"
    packages = str(environment.parent / "lib/python3.11/site-packages")
    output = run(*python, ROOT / "examples/read_file.py", path, PYTHONPATH=packages)
    assert output.endswith("Every byte matches the file.")


def test_the_sdist_installs_and_does_the_main_job(tmp_path, expect_the_main_job):
    python = from_conda_forge("python=3.15", tmp_path) / "bin/python"
    expect_the_main_job(install(built("*.tar.gz"), tmp_path, python))


def test_a_git_url_installs_and_does_the_main_job(tmp_path, expect_the_main_job):
    (tmp_path / "names").write_text("\n".join(files_of_the_tree()))
    script = """
        mkdir repository
        tar -C "$ROOT" -cT "$PWD/names" | tar -C repository -x
        git -C repository init --quiet
        git -C repository add --all
        git -C repository -c user.name=tests -c user.email= commit --quiet --message=all
    """
    shell(script, tmp_path, ROOT=ROOT)
    expect_the_main_job(install(f"git+file://{tmp_path}/repository", tmp_path, sys.executable))


def test_a_build_from_source_names_the_system_package_that_is_missing(tmp_path):
    prefix = from_conda_forge("python=3.12 pip 'setuptools>=77'", tmp_path)

    def failure(**environment):
        script = 'conda/bin/python -m pip wheel --no-deps --no-build-isolation "$SDIST"'
        return shell(script, tmp_path, status=1, SDIST=built("*.tar.gz"), **environment)

    assert "needs a C compiler, and there is no gcc. Install gcc" in failure(PATH="/nowhere")
    assert "needs the C library's headers. Install libc6-dev" in failure(CC="gcc -nostdinc")
    shutil.rmtree(prefix / "include/python3.12")
    assert "needs Python's headers. Install python3.12-dev" in failure()


@in_the_environment
@pytest.mark.parametrize(("extra", "beside"), [("cu12", "25.10"), ("cu13", "26.10")])
def test_the_extras_resolve_beside_a_rapids_release(environment, tmp_path, extra, beside):
    wanted, report = f"{built('*.whl')}[{extra}]", tmp_path / "report.json"
    script = f'{PIP} install --dry-run --report "$REPORT" "$WANTED" "$RAPIDS"'
    rapids = f"rmm-{extra}=={beside}.*"
    shell(script, environment.parents[1], WANTED=wanted, REPORT=report, RAPIDS=rapids)
    names = {each["metadata"]["name"] for each in json.loads(report.read_text())["install"]}
    assert names >= {f"kvikio-{extra}", f"ucxx-{extra}", f"cupy-cuda{extra[2:]}x"}


@in_the_environment
def test_the_wheel_uses_the_system_s_libfabric_or_says_to_install_it(
    environment, tmp_path, path, content
):
    command = environment / "python", "-c", READ_THROUGH_LIBFABRIC, path
    (tmp_path / "libfabric.so.1").touch()  # This hides the system's.
    assert "install it (libfabric1" in run(*command, LD_LIBRARY_PATH=str(tmp_path))
    report = run(environment / "gpuio", "doctor", tmp_path, LD_LIBRARY_PATH=str(tmp_path))
    assert "no libfabric" in report and "libfabric does not work" not in report
    if not shutil.which("fi_info"):
        pytest.skip("needs the system's libfabric")
    assert run(*command) == str(zlib.crc32(content))


def expect_both_examples_to_work(folder, path, content):
    assert run(folder / "checksum", path) == f"{content.size} bytes, whose sum is {content.sum()}"
    assert run(folder / "table", "table.bin").splitlines() == [
        "The last row is 699993; 12800000 bytes came behind it.",
        "Found 21, 699986 and 3500.",
    ]


@in_the_environment
def test_the_examples_build_with_the_printed_flags(environment, examples, path, content):
    script = """
        eval "cc checksum.c $(gpuio config) -o checksum"
        eval "c++ $(gpuio config --cflags) table.cpp $(gpuio config --libs) -o table"
    """
    shell(script, examples, PATH=f"{environment}:{os.environ['PATH']}")
    expect_both_examples_to_work(examples, path, content)


@in_the_environment
def test_the_examples_build_with_cmake(environment, examples, path, content):
    script = 'cmake -B build -Dgpuio_DIR="$(gpuio config --cmake-dir)" && cmake --build build'
    shell(script, examples, PATH=f"{environment}:{os.environ['PATH']}")
    expect_both_examples_to_work(examples / "build", path, content)


@in_the_environment
def test_the_java_example_reads_a_file_and_reports_its_route(environment, tmp_path, path, content):
    jdk = from_conda_forge("openjdk=25", tmp_path) / "lib/jvm/bin"
    source = ROOT / "examples/java/ReadFile.java"
    run(jdk / "javac", "--release", "22", "-Xlint:all", "-Werror", "-d", tmp_path, source)
    library = run(environment / "gpuio", "config", "--library")

    def java(*arguments, stack="1m", **options):
        flags = "--enable-native-access=ALL-UNNAMED", f"-Dgpuio.library={library}", f"-Xss{stack}"
        # With -Xcheck:jni, the JVM reports any change to its signal handlers.
        command = jdk / "java", *flags, "-Xcheck:jni", "-cp", tmp_path, "ReadFile"
        return run(*command, *arguments, **options).splitlines()

    expected = [
        f"Read {content.size} bytes, whose CRC-32 is {zlib.crc32(content):08x}.",
        "The route: transport=file engine=native path=page-cache",
    ]
    assert java(path, "600") == expected
    assert java(path, "600", stack="256k", PYTHONFAULTHANDLER="1") == expected
    assert java(f"nvme://{path}", "600")[1].startswith("The route: transport=nvme engine=native")
    assert "deadline" in java(path, "-1", status=1)[0]
    assert java("/missing", status=1) == ["ReadFile: /missing: No such file or directory"]


@in_the_environment
def test_the_commands_work_with_no_extra(environment, tmp_path):
    assert "OK" in run(environment / "gpuio", "check", "-s", "1", "-f", tmp_path)
    assert "C / Python" in run(
        environment / "gpuio",
        "bench",
        "file-read-from-c",
        "--size=16MiB",
        "--dir",
        tmp_path,
        PATH=os.environ["PATH"],
    )
