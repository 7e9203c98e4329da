"""The `wudabench` command: argument parsing and output only.

Imports are lazy, so that `--help` and `results` never load torch.
"""

import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from wudabench import __version__
from wudabench.cli import analyze, fit, report, storage, sweep
from wudabench.cli.options import Parser
from wudabench.errors import UserError
from wudabench.utils.runtime import defer_unused_metrics, limit_openmp_spin, raise_gc_threshold


def build_parser() -> Parser:
    """Return the parser of the `wudabench` command, with all its subcommands."""
    parser = Parser(
        prog="wudabench",
        description="Learn from a noisily labelled source and an unlabelled target.",
        epilog="example:\n  wudabench table 1 --profile quick",
    )
    parser.add_argument("--version", action="version", version=f"wudabench {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    report.add_report_commands(commands)
    sweep.add_sweep_commands(commands)
    sweep.add_tune_command(commands)
    analyze.add_analyze_command(commands)
    storage.add_store_commands(commands)
    storage.add_data_command(commands)
    fit.add_fit_commands(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments` (by default `sys.argv`), and return its exit status.

    That is 0 on success, 1 if a run failed, 2 for invalid input, or 128 + the signal number.
    """
    log = logging.getLogger("wudabench")
    log.handlers = [logging.StreamHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A Windows pipe's code page cannot encode →.
    limit_openmp_spin()
    defer_unused_metrics()
    raise_gc_threshold()
    previous_handler = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        options = build_parser().parse_with_settings(arguments)
        if getattr(options, "device", None) == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Otherwise autograd initialises the driver.
        exit_status = options.command(options) or 0
        sys.stdout.flush()
        return exit_status
    except BrokenPipeError:  # The reader has closed the pipe, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UserError, OSError) as error:
        log.error("wudabench: %s", error)
        return 2
    except KeyboardInterrupt:
        log.error("Interrupted. Finished runs are stored; rerun the command to resume a sweep.")
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
