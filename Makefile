PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
C_SOURCES := $(wildcard gpuio/*/csrc/* gpuio/*/csrc/*/* gpuio/include/*.h gpuio/include/gpuio/detail/*.h \
	transports/csrc/* transports/*/csrc/* transports/*/*/csrc/*)

# The extra that matches the driver: cu12, cu13, or nothing without a GPU.
EXTRA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\(1[23]\)\..*/cu\1/p')

# Tests start threads and servers, and some have timeouts, so past two, each worker gets two cores.
WORKERS := $(shell cores=$$(nproc); echo $$((cores < 2 ? 0 : cores < 4 ? 2 : cores > 16 ? 8 : cores / 2)))

# Many images set this, and then each of the tests' hundreds of processes would compile gpuio anew.
unexport PYTHONDONTWRITEBYTECODE

# The newest KvikIO and UCXX that are known to work. pyproject.toml has the oldest.
NEWEST_KVIKIO := 26.10.*
NEWEST_UCXX := 0.52.*

# The real KvikIO without CuPy and the CUDA toolkit, which the stand-in driver has no use for.
BARE_KVIKIO := 'kvikio-cu12==$(NEWEST_KVIKIO)' 'libkvikio-cu12==$(NEWEST_KVIKIO)' 'rapids-logger==0.3.*' \
	nvidia-cufile-cu12 cuda-pathfinder packaging

.PHONY: demo test test-slow lint test-system test-ucx test-oldest test-guest test-scale test-example test-frameworks test-vllm test-lmcache test-sanitizers \
	test-wheel test-rocm test-spdk test-libfabric test-objects test-compute-sanitizer wheel docs bench ptx clean

demo: $(VENV)/.installed
	$(BIN)/python examples/read_file.py

# The tests that need nothing special are in two parts, so that `make test` is quick.
PLAIN := -n $(WORKERS) -m 'not (system or scale or ucx or wheel or rocm or spdk or libfabric or objects or frameworks)'
SLOW := $(addprefix tests/,arrays/kernels capi cli device/rocm device/test_capture.py docs server test_examples.py testing \
	transports/nvme transports/objects transports/remote)

test: lint
	$(BIN)/python -m pytest $(PLAIN) $(addprefix --ignore=,$(SLOW))

test-slow: $(VENV)/.tools
	$(BIN)/python -m pytest $(PLAIN) $(SLOW)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# Needs root, for FUSE, loop devices and tmpfs. .ci/run installs the system packages.
test-system: $(VENV)/.tools
	$(PIP) mfusepy
	$(BIN)/python -m pytest -m system

# The UCX data path on the real UCXX, over tcp and shared memory.
test-ucx: $(VENV)/.ucx
	$(BIN)/python -m pytest -n $(WORKERS) -m ucx

# The oldest KvikIO, UCXX and UCX that the extras allow, in front of the newest. The libraries come
# without CuPy and the CUDA toolkit, as above.
test-oldest: $(VENV)/.ucx build/oldest/.installed
	PYTHONPATH=$(abspath build/oldest) GPUIO_TEST_OLDEST=1 $(BIN)/python -m pytest -n $(WORKERS) \
		-m 'not (system or scale or rocm or libfabric or frameworks)' -k 'kvikio or gds or ucx' tests/test_rapids_versions.py \
		tests/device/test_streams.py tests/device/test_capture.py \
		$(addprefix tests/transports/local/test_,gds.py engines.py truncation.py) \
		$(addprefix tests/transports/remote/test_,conformance.py faults.py routes.py)

build/oldest/.installed: tests/oldest-requirements.txt | $(BIN)/python
	rm -rf $(@D)
	$(PIP) --no-deps --no-compile --only-binary :all: --target $(@D) --requirement $<
	@touch $@

# The libfabric data path on the tcp provider. gpuio must have been built where libfabric's headers
# are, so after installing those, run `make clean`. Its benchmark needs fi_pingpong.
test-libfabric: $(VENV)/.tools
	$(BIN)/python -c 'from gpuio.transports.remote import libfabric; print("libfabric", libfabric.version())'
	$(BIN)/python -m pytest -n $(WORKERS) -m libfabric

# DAX devices, NUMA nodes, NVMe and Soft-RoCE, on a real kernel in QEMU. .ci/run installs the system
# packages. It needs micromamba too, to fetch a UCX that has verbs.
test-guest: $(VENV)/.ucx
	$(MAKE) --jobs=2 --output-sync --keep-going $(addprefix guest-,verbs fabric nvme memory spdk)
guest-%:
	$(BIN)/python -m tests.guest $*

# The wheel in environments of its own, and the C, C++ and Java examples on that. It needs cmake,
# and micromamba, which fetches each Python and a JDK.
test-wheel: $(VENV)/.tools wheel
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadgroup -m wheel

# HIP's real headers and libraries, which need no GPU: ROCm 5 from Debian's libamdhip64-dev, which
# .ci/run installs, and ROCm 6 from conda-forge, which takes micromamba.
test-rocm: $(VENV)/.tools build/rocm/.installed
	GPUIO_TEST_ROCM=$(abspath build/rocm) $(BIN)/python -m pytest -n $(WORKERS) -m rocm

build/rocm/.installed:
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels --channel conda-forge \
		hip-runtime-amd=6.3
	@touch $@

# The object stores against real servers on loopback. It needs nginx, which .ci/run installs, and
# micromamba. Azurite gets its Node.js from conda-forge too.
SERVERS := $(abspath build/servers)
test-objects: $(VENV)/.tools build/servers/.installed
	PATH=$(SERVERS)/bin:$$PATH GPUIO_TEST_SERVERS=$(SERVERS)/bin \
		$(BIN)/python -m pytest -n $(WORKERS) -m objects

build/servers/.installed: | $(BIN)/python
	@command -v micromamba >/dev/null || { echo "install micromamba, which fetches the servers"; exit 1; }
	rm -rf $(SERVERS)
	micromamba create --yes --quiet --prefix $(SERVERS) --override-channels --channel conda-forge \
		minio-server=2025.01.20.14.49.07 nodejs=22
	PATH=$(SERVERS)/bin:$$PATH npm install --global --prefix $(SERVERS) --silent --ignore-scripts \
		--no-audit --no-fund azurite@3.35.0
	$(BIN)/python -m venv $(SERVERS)/google
	$(SERVERS)/google/bin/pip install --quiet --disable-pip-version-check gcp-storage-emulator==2026.7.19
	ln -s ../google/bin/gcp-storage-emulator $(SERVERS)/bin
	@touch $@

# The SPDK engine against SPDK's own target. They are skipped unless gpuio was built with SPDK.
test-spdk: $(VENV)/.tools
	$(BIN)/python -m pytest -m spdk

# The soak uses MinIO.
test-scale: $(VENV)/.tools build/servers/.installed
	GPUIO_TEST_SERVERS=$(SERVERS)/bin $(BIN)/python -m pytest -n $(WORKERS) -m scale

# The example transport, installed as its users would, against the conformance suite.
test-example: $(VENV)/.tools
	rm -rf build/example && mkdir -p build/example && cp -a examples/tar_transport build/example/src
	$(PIP) --no-deps --target build/example/site build/example/src
	PYTHONPATH=build/example/site $(BIN)/python -m pytest --import-mode=importlib examples/tar_transport

# Installs PyTorch, JAX and the libraries that gpuio has adapters for, which are large. NVRTC comes
# with them. Some tests download a model of 350 MB from Hugging Face.
FRAMEWORKS := torch==2.13.0 'transformers==5.27.*' 'lightning==2.6.*' accelerate diffusers peft gguf zstandard jax \
	zarr xarray dask h5py hdf5plugin isal backports.zstd==1.9.0 netCDF4 pyarrow tensorstore
$(VENV)/.frameworks: $(VENV)/.tools
	$(PIP) $(FRAMEWORKS)
	@touch $@

test-frameworks: $(VENV)/.frameworks
	GPUIO_TEST_MODEL=distilbert/distilgpt2 $(BIN)/python -m pytest -n $(WORKERS) -m frameworks

# vLLM's official wheel, of 217 MB, without its CUDA packages. Its loaders and its scheduler run on a CPU.
test-vllm: $(VENV)/.frameworks build/vllm/.installed
	PYTHONPATH=build/vllm $(BIN)/python -m pytest tests/integrations/test_vllm.py tests/integrations/vllm_kv

# LMCache's official wheel, in the same way. Its storage manager runs on a CPU.
test-lmcache: $(VENV)/.frameworks build/lmcache/.installed
	PYTHONPATH=build/lmcache $(BIN)/python -m pytest tests/integrations/test_lmcache.py

build/%/.installed: tests/integrations/%-requirements.txt | $(BIN)/python
	rm -rf $(@D)
	$(PIP) --no-deps --no-compile --only-binary :all: --target $(@D) --requirement $<
	@touch $@

# The C code under GCC's sanitizers, built in a copy of the tree. TSan needs fixed addresses.
test-sanitizers: sanitize-asan sanitize-tsan
sanitize-asan: SANITIZE = -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize-tsan: SANITIZE = -fsanitize=thread
# TSan cannot follow a fork or the faults that NumPy posts in a burst, a backlog's reads share one
# buffer on purpose, and it swells a server. The tests on the second line take minutes under it.
sanitize-tsan: EXCEPT = or fork or a_program_that_ends or test_fault_server or backlog or go_in_the_order or hold_little or writer_that_is_killed or writers_that_are_killed \
	or seed_replays or falls_silent or 200_clients or long_requests or test_tokens or test_indexing
sanitize-%: $(VENV)/.tools
	$(PIP) 'setuptools>=77'
	rm -rf build/$* && mkdir -p build/$*
	cp -a gpuio transports tests setup.py pyproject.toml README.md LICENSE build/$*
	cd build/$* && CFLAGS='-g $(SANITIZE)' LDFLAGS='$(SANITIZE)' \
		$(abspath $(BIN))/python setup.py --quiet build_ext --inplace --force
	cd build/$* && setarch -R env CC='gcc $(SANITIZE)' GPUIO_TEST_STANDIN=1 \
		ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS=halt_on_error=1:suppressions=$$PWD/tests/fakes/tsan.supp \
		LD_PRELOAD="$$(gcc -print-file-name=lib$*.so)" $(abspath $(BIN))/python -m pytest \
		-n $(WORKERS) --capture=sys -m 'not system and not ucx and not libfabric and not objects and not frameworks' -k 'not (kvikio or gds or cuda or cupy or tensor $(EXCEPT))' \
		tests/transports/local/test_engines.py tests/device/test_st*.py tests/api/test_handle.py \
		tests/transports/nvme/test_on_files.py tests/core/test_races.py \
		tests/device/rocm/test_transfers.py tests/device/rocm/test_streams.py \
		tests/transports/memory tests/transports/remote tests/server \
		tests/arrays/test_indexing.py tests/arrays/test_cache.py \
		tests/arrays/kernels/test_reads.py tests/arrays/kernels/test_stores.py \
		tests/transports/engine tests/transports/test_iovec.py tests/transports/local/test_file_set.py \
		tests/core/test_small_reads.py tests/core/test_fair_queue.py tests/core/test_permuted_rows.py \
		tests/api/test_source_lists.py tests/api/test_folders.py tests/device/test_snapshot_pool.py \
		tests/blocks tests/arrays/test_inline_fetch.py tests/chunked/test_reading.py \
		tests/formats/test_json.py tests/formats/test_gguf.py tests/device/test_crc32.py tests/checkpoints/test_save_table.py \
		$(addprefix tests/transports/objects/test_,reads.py versions.py attempts.py client.py)

# Needs a GPU and the CUDA toolkit.
test-compute-sanitizer: $(VENV)/.tools
	for tool in memcheck synccheck; do \
		compute-sanitizer --tool $$tool --error-exitcode 1 --report-api-errors no $(BIN)/python -m pytest \
			tests/arrays/kernels/test_reads.py tests/arrays/kernels/test_stores.py || exit; \
	done

# Puts the sdist in dist/, beside a manylinux wheel that is built from it. The compiler and the
# sysroot of glibc 2.28 are conda-forge's, so the wheel does not depend on this machine's glibc.
# That compiler writes its own folder into each library's search path, which patchelf removes.
# libfabric is linked but not bundled, since only a cluster's own build has the providers for its
# cards. The binding is built on version 1.15, so that it loads with every later one.
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
ARCH := $(shell uname -m)
CONDA_PLATFORM := linux-$(subst x86_64,64,$(ARCH))
MANYLINUX := $(abspath build/manylinux)
MANYLINUX_CC := $(ARCH)-conda-linux-gnu-gcc
IN_MANYLINUX := env -u CFLAGS -u CPPFLAGS -u LDFLAGS -u PKG_CONFIG_PATH -u PYTHONPATH \
	PATH="$(MANYLINUX)/bin:$$PATH" CC=$(MANYLINUX_CC) LDSHARED='$(MANYLINUX_CC) -shared' \
	PKG_CONFIG=pkg-config.bin PKG_CONFIG_LIBDIR=$(MANYLINUX)/lib/pkgconfig
wheel: build/manylinux/.installed
	rm -rf dist build/wheel && mkdir -p dist build/wheel/packed
	@$(IN_MANYLINUX) python -m build --quiet --no-isolation --outdir build/wheel
	@$(IN_MANYLINUX) wheel unpack --dest build/wheel/unpacked build/wheel/*.whl
	@$(IN_MANYLINUX) find build/wheel/unpacked -name '*.so' -exec patchelf --remove-rpath {} +
	@$(IN_MANYLINUX) wheel pack --dest-dir build/wheel/packed build/wheel/unpacked/*
	@$(IN_MANYLINUX) auditwheel repair --plat manylinux_2_28_$(ARCH) --only-plat \
		--exclude libfabric.so.1 --wheel-dir dist build/wheel/packed/*.whl
	mv build/wheel/*.tar.gz dist

build/manylinux/.installed:
	@test -n '$(CONDA)' || { echo "install micromamba, mamba or conda, which fetches the compiler"; exit 1; }
	rm -rf $(MANYLINUX)
	$(CONDA) create --yes --quiet --prefix $(MANYLINUX) --override-channels --channel conda-forge \
		python=3.11 pip pkg-config libfabric=1.15 gcc_impl_$(CONDA_PLATFORM)=14 sysroot_$(CONDA_PLATFORM)=2.28
	$(MANYLINUX)/bin/python -m pip install --quiet --disable-pip-version-check \
		'auditwheel==6.*' 'build>=1.4' patchelf 'setuptools>=77' wheel
	@touch $@

# Builds the manual into build/site, and fails on a broken link.
docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

$(VENV)/.docs: $(VENV)/.installed
	$(PIP) --editable '.[docs]'
	@touch $@

bench: $(VENV)/.installed
	$(BIN)/gpuio bench

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpuio needs Python 3.11+")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py $(C_SOURCES) | $(BIN)/python
	$(PIP) --editable '.$(if $(EXTRA),[$(EXTRA)])'
	@touch $@

$(VENV)/.tools: $(VENV)/.installed
	$(PIP) --editable '.[dev]'
	$(if $(EXTRA),,$(PIP) --no-deps $(BARE_KVIKIO))
	@touch $@

$(VENV)/.ucx: $(VENV)/.tools
	$(if $(EXTRA),,$(PIP) --editable '.[ucx]' 'ucxx-cu12==$(NEWEST_UCXX)')
	@touch $@

# Needs nvcc. The kernels use nothing recent but a hint, so that is dropped, and their headers are
# lowered to suit older drivers.
ptx:
	for kernel in gpuio/device/*.cu; do \
		nvcc -ptx -O3 -o - $$kernel | sed -e '/^\/\//d' -e '/used_bytes_mask/d' \
			-e 's/^\.version .*/.version 7.0/' -e 's/^\.target .*/.target sm_70/' > $${kernel%.cu}.ptx; \
	done

clean:
	rm -rf $(VENV) build dist *.egg-info gpuio/*/*.so transports/*.so transports/*/*.so transports/*/*/*.so
