"""`graphconv explain`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from graphconv.arrays import get_default_backend
from graphconv.cache.keys import PlanKey
from graphconv.cli import arguments as shared
from graphconv.cli import output
from graphconv.devices import get_default_device, parse_device
from graphconv.errors import InvalidValueError
from graphconv.planning.planner import PLANNER
from graphconv.workloads import Workload
from graphconv.workloads.parse_context import ParseContext
from graphconv.workloads.table import read_row

_PROBLEM_HELP = (
    "A workload file, or the cells of one row: c=64 spatial=56x56 k=64 kernel=3 padding=1."
)


def run_explain(
    problem: Annotated[list[str], typer.Argument(help=_PROBLEM_HELP)],
    layer: Annotated[str | None, typer.Option(help="A layer's name or line number.")] = None,
    batch: shared.Batches = None,
    shape: shared.Shapes = None,
    dtype: shared.DTypeName = None,
    layout: shared.LayoutName = None,
    device: shared.DeviceName = None,
    tune: shared.Tune = None,
    deterministic: shared.Deterministic = True,
    allow_tf32: shared.AllowTf32 = False,
    workspace_limit: shared.WorkspaceLimit = None,
    exclude: shared.Exclude = None,
) -> None:
    """Show how one problem's plan was selected, and each candidate's time or rejection reason."""
    options = shared.make_options(tune, deterministic, allow_tf32, workspace_limit, exclude)
    if all("=" in argument and not os.path.lexists(argument) for argument in problem):
        context = ParseContext(
            Path("arguments"),
            shared.parse_batch_sizes(batch),
            dtype,
            layout,
            output.print_diagnostic,
            shared.parse_shape_flags(shape),
        )
        workloads = read_row([argument.partition("=")[::2] for argument in problem], context)
    else:
        workloads = shared.read_files(problem, batch, dtype, layout, shape)
    target_device = get_default_device() if device is None else parse_device(device)
    for workload in _select_layer(workloads, layer):
        key = PlanKey.from_options(
            workload.problem, target_device, workload.resolve_options(options)
        )
        selection = PLANNER.get_selection(key, options, get_default_backend(target_device))
        # A search enumerates lazily, so its record may not list every candidate.
        results = {
            result.name: result
            for result in (*PLANNER.list_candidate_results(key), *selection.record.outcomes)
        }
        record = replace(selection.record, outcomes=tuple(results.values()))
        output.print_result(replace(selection, record=record).explain())


def _select_layer(workloads: list[Workload], layer: str | None) -> list[Workload]:
    """Return the workloads of one layer: one for each batch size and convolution kind."""
    names = list(dict.fromkeys(workload.name for workload in workloads))
    matches = [name for name in names if layer in (None, name, name.rpartition(":")[2])]
    if len(matches) != 1:
        listed = ", ".join((matches or names)[:5]) + ", ..." * (len(matches or names) > 5)
        cause = f"there are {len(matches)} layers" if matches else f"there is no layer {layer!r}"
        raise InvalidValueError(
            f"{cause}; set --layer to one of {listed} (`graphconv warm --dry-run` lists them)"
        )
    return [workload for workload in workloads if workload.name in matches]
