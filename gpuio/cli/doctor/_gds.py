"""Examines what GPUDirect Storage needs. A transfer shows whether it works; this shows why not."""

import os
from collections.abc import Iterator

from gpuio.cli.doctor import _sysfs
from gpuio.cli.doctor._findings import Facts, Findings, why_unusable
from gpuio.transports.local import (
    GDS_STORAGE_ADVICE,
    cufile_json_path,
    gds_obstacle,
    is_cufile_switch_on,
    kvikio_error_text,
    load_kvikio,
    parse_cufile_json,
)

IOMMU_MODES = {"identity": "pass-through", "DMA": "translating", "DMA-FQ": "translating"}

Causes = Iterator[tuple[str, str]]
"""Pairs of something that keeps GDS from working, and its fix."""


def probe() -> Iterator[Facts]:
    """Load KvikIO, through which gpuio reaches cuFile."""
    try:
        library = load_kvikio()
    except ImportError as error:
        yield {"missing": str(error)}
        return
    yield {"version": library.__version__}
    try:
        yield {"compat_mode": library.defaults.is_compat_mode_preferred()}
    except ValueError as error:
        yield {"failure": kvikio_error_text(error)}


def examine(findings: Findings) -> None:
    facts = findings.facts["gds"] = {
        **_module_facts(),
        **_cufile_json_facts(),
        "kvikio": _kvikio_facts(findings),
    }
    findings.facts["iommu"] = _iommu_facts(findings.gpu)
    _add_rows(findings, facts)
    routes = findings.results["storage"].get("routes", [])
    is_local = "path" in findings.results["storage"]
    is_set_up = facts["nvidia_fs"] or facts["use_pci_p2pdma"]
    if not findings.gpu or not is_local or any(route["path"] == "gds" for route in routes):
        causes = []
    else:
        causes = [*_kernel_causes(facts), *_library_causes(findings, facts)]
        if is_set_up:  # Until GDS is set up, advice about the file system would be noise.
            causes += _file_system_causes(findings.facts["storage"])
    if error := facts["cufile_json_error"]:
        fix = "correct it, or name another in CUFILE_ENV_PATH_JSON"
        causes.insert(0, (f"{facts['cufile_json']} cannot be used ({error})", fix))
    for what, fix in causes:
        findings.add_problem("gds", f"No GDS: {what}", fix)
    # Arm's IOMMU does not get in the way of DMA between devices.
    translates = findings.facts["iommu"] == {"mode": "translating", "is_arm": False}
    if findings.gpu and translates and is_set_up:
        findings.add_problem(
            "iommu",
            "The IOMMU translates addresses, which slows or breaks DMA between devices",
            "boot with intel_iommu=off or amd_iommu=off; or, if it is needed, with iommu=pt",
        )


def _module_facts() -> Facts:
    return {
        "nvidia_fs": _sysfs.exists("proc/driver/nvidia-fs"),
        "nvidia_fs_version": _sysfs.read_text("sys/module/nvidia_fs/version") or None,
    }


def _cufile_json_facts() -> Facts:
    path, is_named = cufile_json_path(), bool(os.environ.get("CUFILE_ENV_PATH_JSON"))
    settings, error, is_absent = {}, None, False
    try:
        settings = parse_cufile_json(path if is_named else _sysfs.rooted(path.relative_to("/")))
    except (OSError, ValueError) as failure:
        is_absent = isinstance(failure, FileNotFoundError) and not is_named
        if not is_absent:
            error = getattr(failure, "strerror", None) or str(failure)
    allowed = is_cufile_switch_on({"allow_compat_mode": True, **settings}, "allow_compat_mode")
    forced = is_cufile_switch_on(settings, "force_compat_mode")
    return {
        "cufile_json": None if is_absent else str(path),
        "cufile_json_from_environment": is_named,
        "cufile_json_error": error,
        "use_pci_p2pdma": is_cufile_switch_on(settings, "use_pci_p2pdma"),
        "cufile_compat_mode": "forced" if forced else "allowed" if allowed else "forbidden",
    }


def _kvikio_facts(findings: Findings) -> Facts:
    result = findings.results["kvikio"]
    return {
        "version": result.get("version"),
        "compat_mode": result.get("compat_mode"),
        "setting": os.environ.get("KVIKIO_COMPAT_MODE") or "AUTO",
        "why_unusable": why_unusable(result),
    }


def _iommu_facts(gpu: Facts | None) -> Facts:
    units = _sysfs.glob("sys/class/iommu")
    types = (
        [_sysfs.read_text(f"sys/bus/pci/devices/{gpu['bus_id']}/iommu_group/type")] if gpu else []
    )
    types += map(_sysfs.read_text, _sysfs.glob("sys/kernel/iommu_groups", "*/type")[:1])
    mode = IOMMU_MODES.get(next(filter(None, types), ""), "on") if units else "off"
    return {"mode": mode, "is_arm": any("smmu" in unit.name for unit in units)}


def _add_rows(findings: Findings, facts: Facts) -> None:
    kvikio, version = facts["kvikio"], facts["nvidia_fs_version"]
    origin = " (CUFILE_ENV_PATH_JSON)" * facts["cufile_json_from_environment"]
    findings.add_row(
        "GDS",
        f"nvidia-fs {version or 'is loaded'}" if facts["nvidia_fs"] else "no nvidia-fs",
        f"PCI P2P DMA {'on' if facts['use_pci_p2pdma'] else 'off'}",
        f"{facts['cufile_json']}{origin}" if facts["cufile_json"] else "no cufile.json",
    )
    state = f"{'on' if kvikio['compat_mode'] else 'off'} ({kvikio['setting']})"
    findings.add_row(
        "Compat",
        "no KvikIO" if kvikio["why_unusable"] else f"KvikIO's mode is {state}",
        f"cuFile's mode is {facts['cufile_compat_mode']}",
    )
    findings.add_row("IOMMU", findings.facts["iommu"]["mode"])


def _kernel_causes(facts: Facts) -> Causes:
    if facts["nvidia_fs"]:
        if not _sysfs.glob("dev", "nvidia-fs*"):
            yield (
                "nvidia-fs is loaded, but /dev/nvidia-fs0 is missing",
                "start the container with NVIDIA_GDS=enabled, or pass it those devices",
            )
    elif not facts["use_pci_p2pdma"]:
        yield (
            "nvidia-fs is not loaded, and PCI P2P DMA is not enabled",
            "install nvidia-fs; or for NVMe, with CUDA 12.8 and Linux 6.2 or later, "
            'set "use_pci_p2pdma": true in cufile.json (in "properties", and in "block"."nvme")',
        )
    else:
        yield from _p2p_dma_causes()


def _p2p_dma_causes() -> Causes:
    if (symbols := _sysfs.read_text("proc/kallsyms")) and "p2pdma" not in symbols:
        yield "this kernel has no PCI P2P DMA", "use one with CONFIG_PCI_P2PDMA, or nvidia-fs"
    if "Open Kernel Module" not in _sysfs.read_text("proc/driver/nvidia/version"):
        yield (
            "PCI P2P DMA needs NVIDIA's open kernel module",
            "install that, of version 565 or later",
        )
    if _sysfs.read_text("sys/module/nvme_core/parameters/multipath") == "Y":
        yield "NVMe multipathing rules out PCI P2P DMA", "boot with nvme_core.multipath=N"
    options = _sysfs.read_text("proc/driver/nvidia/params")
    if options and "rmforcestaticbar1=1" not in options.lower() and os.uname().machine == "x86_64":
        yield (
            "PCI P2P DMA needs a static BAR1",
            'load nvidia with NVreg_RegistryDwords="RMForceStaticBar1=1;RmForceDisableIomapWC=1;"',
        )


def _library_causes(findings: Findings, facts: Facts) -> Causes:
    kvikio = facts["kvikio"]
    if facts["cufile_compat_mode"] == "forced":
        if "CUFILE_FORCE_COMPAT_MODE" in os.environ:
            fix = "unset CUFILE_FORCE_COMPAT_MODE"
        else:
            fix = 'drop "force_compat_mode" from cufile.json'
        yield "cuFile is forced into its compatibility mode", fix
    if "missing" in findings.results["kvikio"]:
        extra = "cu12" if findings.facts["gpu"]["cuda"].startswith("12") else "cu13"
        yield kvikio["why_unusable"].partition(": install")[0], f'pip install "gpuio[{extra}]"'
    elif kvikio["why_unusable"]:
        fix = "check the KVIKIO_ variables, and see the logs under --json"
        yield f"KvikIO does not start: {kvikio['why_unusable']}", fix
    elif kvikio["compat_mode"]:
        yield "KvikIO is in its compatibility mode", _fix_for_kvikio(kvikio["setting"])


def _fix_for_kvikio(setting: str) -> str:
    if setting.upper() != "AUTO":
        return "unset KVIKIO_COMPAT_MODE"
    if "microsoft" in _sysfs.read_text("proc/sys/kernel/osrelease").lower():
        return "run outside WSL, which has no GDS"
    if not os.access(_sysfs.rooted("run/udev"), os.R_OK):
        return "it needs /run/udev: start the container with -v /run/udev:/run/udev:ro"
    return "install cuFile (libcufile.so.0), which comes with the CUDA toolkit"


def _file_system_causes(storage: Facts) -> Causes:
    kind, options = storage["file_system"], storage["options"]
    others = [drive["name"] for drive in storage["drives"] if not drive["name"].startswith("nvme")]
    if kind and (obstacle := gds_obstacle(kind, options)):
        yield obstacle
    elif others:
        yield f"{others[0]} is not an NVMe drive", GDS_STORAGE_ADVICE
    elif kind == "ext4" and "data=ordered" not in options:
        yield "cuFile wants ext4 mounted with data=ordered", "add that to the options in /etc/fstab"
