"""The command `analyze`."""

__lazy_modules__ = [
    "wudabench.analysis.page",
    "wudabench.analysis.training",
    "wudabench.data.registry",
    "wudabench.engine.saved_runs",
]

import logging
import re
from pathlib import Path
from typing import Any

from wudabench.analysis.page import render_analysis
from wudabench.analysis.training import RunCrashedError, keep_run
from wudabench.cli.options import (
    Options,
    add_command,
    add_device_option,
    add_settings_option,
    add_store_option,
    make_int_parser,
    select_profile,
)
from wudabench.data.registry import attach_fingerprints
from wudabench.engine.saved_runs import load_saved_run
from wudabench.errors import UserError
from wudabench.recipes.methods import check_overrides
from wudabench.recipes.runs import Run, expand_grid
from wudabench.store import ResultStore
from wudabench.utils.outputs import check_replaceable, write_outputs

log = logging.getLogger("wudabench")
# Where pages are written unless `--out` is given.
DEFAULT_OUTPUT_DIRECTORY = Path("results/analysis")


def add_analyze_command(commands: Any) -> None:
    """Add `analyze` to the subparsers `commands`."""
    example = "analyze --task books-dvd --method bnet --noise S20 --profile paper"
    parser = add_command(commands, "analyze", _analyze_run, example)
    parser.add_argument("--task", required=True, help="one task, or a task recipe")
    parser.add_argument("--method", required=True, help="a built-in method or a method recipe")
    parser.add_argument("--noise", help="label noise, as in S20 (default: the task's first)")
    parser.add_argument(
        "--seed", type=make_int_parser(0, 2**31), default=0, metavar="K", help="(default: 0)"
    )
    parser.add_argument(
        "--profile", help="smoke, quick, standard or paper (default: paper on a GPU, else quick)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=DEFAULT_OUTPUT_DIRECTORY,
        metavar="PATH",
        help=f"an .html file, or the directory for one (default: {DEFAULT_OUTPUT_DIRECTORY})",
    )
    add_settings_option(parser)
    add_store_option(parser)
    add_device_option(parser)


def _analyze_run(options: Options) -> int:
    """Explain one run on a self-contained HTML page, training it first if it was not kept."""
    check_overrides([options.method], options.overrides)
    if not options.profile:
        log.info(select_profile(options, _resolve_run))
    run = _resolve_run(options)
    output_path = _get_output_path(options.out, run)
    check_replaceable([output_path])
    store = ResultStore(options.store)
    runs, errors = attach_fingerprints([run])
    if errors:
        raise UserError("\n".join(map(str, errors)))
    (run,) = runs
    try:
        result = keep_run(run, store, options.device)
    except RunCrashedError as error:
        log.error("Failed: %s", error)
        return 1
    saved_run = load_saved_run(store.get_weights_path(run.key))
    write_outputs({output_path: render_analysis(run, result, saved_run).encode(errors="replace")})
    print(output_path)
    return 0


def _resolve_run(options: Options) -> Run:
    noises = [options.noise] if options.noise else None
    seeds = [options.seed or 0]
    runs = expand_grid(
        [options.task], [options.method], options.profile, noises, seeds, options.overrides
    )
    task_names = list(dict.fromkeys(run.task.name for run in runs))
    if len(task_names) > 1:
        raise UserError(
            f"--task must name one task, but {options.task!r} has {len(task_names)}: "
            f"{', '.join(task_names)}"
        )
    return runs[0]


def _get_output_path(output: Path, run: Run) -> Path:
    """Return `output` if it names a page, and otherwise a file for `run` in that directory."""
    if output.suffix == ".html":
        return output
    if output.is_file() or (output.suffix and not output.is_dir()):
        raise UserError(f"--out must be an .html file or a directory, got {output}")
    parts = [run.task.name, str(run.noise), run.setup.method.name, run.profile, f"seed{run.seed}"]
    if run.setup.overrides:
        parts.append(run.definition[:8])
    name = re.sub(r"[^\w-]+", "-", "_".join(parts))
    return output / f"{name}.html"
