"""`graphconv doctor`."""

import os
import platform
from collections.abc import Iterator

import typer

import graphconv
from graphconv.cache import maintenance
from graphconv.cache.directory import CacheDirectory
from graphconv.cache.disk import DiskCache
from graphconv.cli import output
from graphconv.cli.diagnosis import Finding, check_installation
from graphconv.cli.installation import inspect_installation
from graphconv.devices import Device, gpu_count, parse_device
from graphconv.engines.candidate_id import CandidateId
from graphconv.engines.triton.toolchain import find_toolchain_error
from graphconv.errors import NoPlanError, describe_failure
from graphconv.functional.plans import conv_graph, engine_configs, plan
from graphconv.graph import TensorDesc
from graphconv.options import Options
from graphconv.planning.environment import get_environment
from graphconv.workloads.layers import MemoryFormat

type _ReportRow = tuple[str, str]
# A working engine may still have its first candidates rejected, so several are tried.
_MAX_ATTEMPTS = 4


def run_doctor() -> None:
    """Print the loaded versions, test each engine, and report each error with its fix."""
    findings: list[Finding] = []
    # Devices come first, because cuDNN loads most of its libraries on first use.
    devices, device_rows = _try_devices(findings)
    installation = inspect_installation()
    rows = [("graphconv", graphconv.__version__), ("Python", platform.python_version())]
    rows.append(
        ("driver", "CUDA {}.{}".format(*installation.driver) if installation.driver else "none")
    )
    rows += [*installation.versions.items(), *installation.wheels.items()]
    rows += [("loaded", str(path)) for path in installation.libraries]
    rows += [*device_rows, *_inspect_caches(devices, findings)]
    findings = check_installation(installation) + findings
    if installation.driver and not gpu_count() and not findings:
        fix = "check nvidia-smi and CUDA_VISIBLE_DEVICES; a container needs --gpus"
        findings.append(Finding("there is an NVIDIA driver, but no GPU can be used", fix))
    output.print_table(("component", "status"), rows)
    for description, fix in findings:
        output.print_result(f"\nerror: {description}\n  fix: {fix}")
    if not findings:
        output.print_result(
            "\nNo errors found." + " With no GPU, only the CPU is used." * (not gpu_count())
        )
    raise typer.Exit(bool(findings))


def _try_devices(findings: list[Finding]) -> tuple[list[Device], list[_ReportRow]]:
    devices: list[Device] = []
    rows = []
    for name in ("cpu", *(f"cuda:{ordinal}" for ordinal in range(gpu_count()))):
        try:
            device = parse_device(name)
            engines = list(_iter_working_engines(device, findings))
        except Exception as cause:  # A broken installation may raise anything.
            description = f"{name}: {describe_failure(cause)}"
            findings.append(Finding(description, "fix any error above, and check nvidia-smi"))
        else:
            devices.append(device)
            rows.append((name, f"{device.model}; validated engines: {', '.join(engines)}"))
    return devices, rows


def _iter_working_engines(device: Device, findings: list[Finding]) -> Iterator[str]:
    """Yield the engines that pass validation on a small layer. The plan caches are not used."""
    order = MemoryFormat.CHANNELS_LAST.get_axis_order(4)
    x, w = (
        TensorDesc.dense(shape, "float16", order) for shape in ((2, 32, 16, 16), (32, 32, 3, 3))
    )
    graph, options = conv_graph(x, w, padding=1), Options(tune="heuristic")
    names_by_engine: dict[str, list[str]] = {}
    rejection_reasons = {}
    for name, _, reason in engine_configs(graph, options, device, dropped=True):
        engine_id = CandidateId.parse_name(name).engine_id
        engine = str(engine_id)
        if reason:
            rejection_reasons[engine] = reason
        elif not engine_id.rewrites:  # A rewrite only wraps the other engines.
            names_by_engine.setdefault(engine, []).append(name)
    if device.is_gpu:
        names_by_engine.setdefault("cudnn", [])  # cuDNN must support every GPU; Triton need not.
        if issue := find_toolchain_error(device):
            description = f"graphconv's kernels cannot run on {device}: {issue.cause}"
            findings.append(Finding(description, issue.fix))
            names_by_engine = {"cudnn": names_by_engine["cudnn"]}
    for engine, names in names_by_engine.items():
        last_reason = rejection_reasons.get(engine, "the engine has no candidates")
        for name in names[:_MAX_ATTEMPTS]:
            try:
                plan(graph, options, device, candidate=name)
            except NoPlanError as cause:
                last_reason = str(cause).splitlines()[-1].strip()
            else:
                yield engine
                break
        else:
            fix = f"fix any error above; until then, Options(exclude_engines=[{engine!r}]) skips it"
            findings.append(Finding(f"{engine} does not work on {device}: {last_reason}", fix))


def _inspect_caches(devices: list[Device], findings: list[Finding]) -> Iterator[_ReportRow]:
    disk = DiskCache.from_environment()
    root = disk.writable.root.absolute()
    existing_ancestor = next(path for path in (root, *root.parents) if os.path.lexists(path))
    if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK | os.X_OK)):
        fix = "set GRAPHCONV_CACHE_DIR to a writable directory; list a read-only cache in "
        findings.append(Finding(f"{root} cannot be written", fix + "GRAPHCONV_SHIPPED_CACHE"))
    for directory in (disk.writable, *disk.shipped):
        is_shipped = directory is not disk.writable
        try:
            directory.check_root()
            stored_count, usable_count = _count_plans(directory, devices)
        except OSError as cause:
            fix = "fix its permissions, or use another directory"
            findings.append(Finding(f"{directory.root} cannot be used: {cause}", fix))
            continue
        if is_shipped and not usable_count:
            description = (
                f"the shipped cache {directory.root} has no plan for these devices and versions"
            )
            fix = "check the path, or warm it again; `graphconv cache list --dir` shows its plans"
            findings.append(Finding(description, fix))
        plans = output.format_count(stored_count, "plan")
        summary = f"{directory.root}: {plans}, {usable_count} usable here"
        yield "shipped cache" if is_shipped else "cache", summary


def _count_plans(directory: CacheDirectory, devices: list[Device]) -> tuple[int, int]:
    environments = [get_environment(device) for device in devices]
    records = [
        record_file.record
        for record_file in maintenance.iter_record_files(directory)
        if record_file.record
    ]
    return len(records), sum(record.environment in environments for record in records)
