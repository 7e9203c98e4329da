"""Options that several commands share.

They also accept the spellings that a wandb agent passes: `['a', 'b']`, `None` and `False`.
"""

__lazy_modules__ = ["torch"]

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from wudabench.errors import UserError
from wudabench.recipes.settings import parse_overrides
from wudabench.results import METRICS

Options = argparse.Namespace
# Upper limit of `--seeds`.
MAX_SEEDS = 10_000


class Parser(argparse.ArgumentParser):
    """An argument parser that raises `UserError` instead of exiting."""

    def __init__(self, **keywords: Any) -> None:
        defaults: dict[str, Any] = {
            "formatter_class": argparse.RawDescriptionHelpFormatter,
            "allow_abbrev": False,
        }
        super().__init__(**defaults | keywords)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see `{self.prog} --help`)")

    def _get_value(self, action: argparse.Action, text: str) -> Any:
        """Convert `text`, reading "None" as the default of any optional argument.

        A wandb agent passes a null parameter as `--name=None`, which would otherwise be rejected
        or taken for a name. argparse has no public hook that applies to every option.
        """
        if text == "None" and action.option_strings and not action.required:
            if not isinstance(action.default, str):
                return action.default
            text = action.default
        return super()._get_value(action, text)

    def parse_with_settings(self, arguments: Sequence[str] | None) -> Options:
        """Parse `arguments`. In a command with `--set`, `--name=value` means `--set name=value`."""
        options, extra_arguments = self.parse_known_args(arguments)
        accepts_settings = hasattr(options, "set")
        unrecognised = [
            argument
            for argument in extra_arguments
            if not (accepts_settings and argument.startswith("--") and "=" in argument)
        ]
        if unrecognised:
            self.error(f"unrecognised arguments: {' '.join(unrecognised)}")
        if accepts_settings:
            assignments = [assignment for assignment in options.set if assignment]
            assignments += [argument.removeprefix("--") for argument in extra_arguments]
            options.overrides = parse_overrides(assignments)
        if getattr(options, "prune", False) and not options.archive:
            self.error("--prune requires --archive")
        if getattr(options, "debug", False) and options.slurm:
            self.error("--debug trains in this process, so it cannot be combined with --slurm")
        return options


def parse_names(text: str) -> list[str]:
    """Return the names in `text`, which has the form `a,b` or `['a', 'b']`."""
    items = [item.strip(" '\"") for item in text.strip().strip("[]").split(",")]
    return [item for item in items if item]


def parse_existing_path(text: str) -> Path:
    """Return `text` as a path, which must exist."""
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text)


def make_int_parser(minimum: int, maximum: int) -> Callable[[str], int]:
    """Return an argparse type for integers from `minimum` to `maximum`, inclusive."""

    def parse_int(text: str) -> int:
        if not (text.isdecimal() and minimum <= int(text) <= maximum):
            raise argparse.ArgumentTypeError(
                f"expected an integer from {minimum} to {maximum}, got {text!r}"
            )
        return int(text)

    return parse_int


def make_option_parser(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Return an argparse type that calls `parse`, and adds the option's name to a `UserError`."""

    def parse_option(text: str) -> Any:
        try:
            return parse(text)
        except UserError as error:
            raise argparse.ArgumentTypeError(error) from error

    return parse_option


def _parse_boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "none"):
        raise argparse.ArgumentTypeError(f"expected True or False, got {text!r}")
    return text.lower() == "true"


def _parse_device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"expected auto, cpu, cuda or cuda:N, got {text!r}")
    return text


def add_command(
    commands: Any, name: str, handler: Callable[[Options], Any], example: str
) -> Parser:
    """Add the subcommand `name` to the subparsers `commands`, and return its parser.

    `handler` runs it. Its help text is the docstring of `handler`, followed by `example`.
    """
    summary = handler.__doc__ or ""
    epilog = f"example:\n  wudabench {example}"
    parser = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
    parser.set_defaults(command=handler)
    return parser


def add_flag(parser: Any, name: str, help: str) -> None:
    """Add the Boolean option `name` to `parser`. It accepts an optional True or False."""
    parser.add_argument(
        name, nargs="?", const=True, default=False, type=_parse_boolean, metavar="BOOL", help=help
    )


def add_store_option(parser: Parser, help: str = "the directory of results") -> None:
    """Add `--store` to `parser`."""
    default = Path("results/store")
    parser.add_argument(
        "--store", type=Path, default=default, metavar="DIR", help=f"{help} (default: {default})"
    )


def add_archive_options(parser: Parser, description: str) -> None:
    """Add `--archive` and `--prune` to `parser`. `description` says which results are archived."""
    parser.add_argument(
        "--archive", type=Path, metavar="FILE", help=f"add {description} to this .jsonl.gz file"
    )
    add_flag(parser, "--prune", "with --archive, remove all other runs from the archive")


def add_settings_option(parser: Parser) -> None:
    """Add `--set` to `parser`."""
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="override a setting, or with METHOD.NAME one method's setting or argument; repeatable",
    )


def add_metric_option(parser: Parser, help: str) -> None:
    """Add `--metric` to `parser`."""
    parser.add_argument(
        "--metric", choices=METRICS, default="accuracy", help=f"{help} (default: accuracy)"
    )


def add_device_option(parser: Parser) -> None:
    """Add `--device` to `parser`."""
    parser.add_argument(
        "--device",
        type=_parse_device,
        default="auto",
        help="auto, cpu, cuda or cuda:N (default: auto)",
    )


def add_grid_options(
    parser: Parser,
    methods_help: str,
    seeds_help: str = "use seeds 0…N−1 (default: the profile's seed count)",
) -> None:
    """Add the options that define a grid of runs, and `--store`, to `parser`."""
    parser.add_argument(
        "--tasks",
        type=parse_names,
        help="tasks, task suites or task recipes, as in books-dvd,digits",
    )
    parser.add_argument(
        "--noise", type=parse_names, help="label noise, as in S20,P45,I30,none (default: per task)"
    )
    parser.add_argument("--methods", type=parse_names, help=methods_help)
    parser.add_argument(
        "--profile", help="smoke, quick, standard or paper (default: paper on a GPU, else quick)"
    )
    parser.add_argument("--seeds", type=make_int_parser(1, MAX_SEEDS), metavar="N", help=seeds_help)
    add_settings_option(parser)
    add_store_option(parser)


def add_launcher_options(parser: Parser) -> None:
    """Add the options that control where and how a sweep is trained to `parser`."""
    add_device_option(parser)
    parser.add_argument(
        "--workers",
        type=make_int_parser(1, 4096),
        metavar="N",
        help="number of worker processes (default: one per core or GPU, "
        "or four per GPU for a plain LightningModule)",
    )
    add_flag(parser, "--dry-run", "list the missing runs and estimate their training time")
    add_flag(parser, "--debug", "train one run in this process, where breakpoint() works")
    add_flag(parser, "--keep", "also store each run's weights and its predictions on the target")
    add_flag(parser, "--wandb", "also upload the results to Weights & Biases")
    slurm = parser.add_argument_group("Slurm")
    add_flag(slurm, "--slurm", "train in a job array of --workers jobs (default: 8 jobs)")
    slurm.add_argument("--partition", help="the partition to submit to")
    slurm.add_argument("--account", help="the account to charge")
    slurm.add_argument(
        "--minutes",
        type=make_int_parser(3, 100_000),
        default=240,
        help="time limit per job (default: 240)",
    )
    slurm.add_argument(
        "--memory",
        type=make_int_parser(1, 100_000),
        metavar="GB",
        help="memory per job (default: the cluster's)",
    )


def select_profile(options: Options, validate: Callable[[Options], object]) -> str:
    """Set `options.profile` if it was not given, and return a line that explains the choice.

    Detecting a GPU takes seconds, so `validate` is first called with a minimal version of
    `options`, to report invalid input at once.
    """
    if options.profile:
        return f"Profile: {options.profile}"
    validate(Options(**vars(options) | {"profile": "quick", "seeds": 1, "seed": None}))
    device = getattr(options, "device", "auto")
    uses_gpu = device.startswith("cuda") or (device == "auto" and torch.cuda.is_available())
    options.profile = "paper" if uses_gpu else "quick"
    reason = "there is a CUDA device" if uses_gpu else "no CUDA device is in use"
    return f"Profile: {options.profile}, because {reason} (PROFILE= or --profile chooses another)"
