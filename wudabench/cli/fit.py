"""The commands for a user's data: `fit`, `predict` and `compare`."""

__lazy_modules__ = [
    "rich.console",
    "rich.progress",
    "wudabench.estimator.ambiguities",
    "wudabench.estimator.compare",
    "wudabench.estimator.finetuning",
    "wudabench.estimator.fit",
    "wudabench.estimator.model",
    "wudabench.estimator.outputs",
    "wudabench.estimator.target_prior",
    "wudabench.io.loader",
    "wudabench.io.parsing",
    "wudabench.preprocessing.backbone_files",
]

import argparse
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from wudabench.cli.options import (
    Options,
    Parser,
    add_command,
    add_device_option,
    add_flag,
    add_settings_option,
    make_int_parser,
    make_option_parser,
    parse_existing_path,
    parse_names,
)
from wudabench.errors import UserError
from wudabench.estimator.ambiguities import check_label_is_categorical
from wudabench.estimator.compare import rank_methods, score_seeds
from wudabench.estimator.defaults import (
    AUTO,
    check_fit_choices,
    get_encoding_settings,
    load_fit_recipe,
    merge_settings,
)
from wudabench.estimator.finetuning import make_finetune_settings
from wudabench.estimator.fit import encode_data, fit_model
from wudabench.estimator.model import EncodedData, load_model
from wudabench.estimator.outputs import format_predictions_csv, write_fit_outputs
from wudabench.estimator.target_prior import resolve_target_prior
from wudabench.io.loader import LoadedData, ReadOptions, load_data, match_classes
from wudabench.io.parsing import ParseOptions
from wudabench.preprocessing.backbone_files import check_backbone_name
from wudabench.results import format_csv
from wudabench.utils.outputs import check_replaceable
from wudabench.utils.runtime import retain_freed_memory

log = logging.getLogger("wudabench")
# The data options in the usage examples of `fit` and `compare`.
EXAMPLE_OPTIONS = "--source labelled.csv --label species --target unlabelled.csv"
# The files that `fit` writes in --out.
OUTPUT_FILES = ("predictions.csv", "suspects.csv", "report.html", "model.json", "model.safetensors")
# The default of `compare --methods`.
DEFAULT_METHODS = "auto,swallowtail,bnet,co-atda,dann,source-only"


def add_fit_commands(commands: Any) -> None:
    """Add `fit`, `predict` and `compare` to the argparse subparsers `commands`."""
    _add_fit_command(commands)
    _add_predict_command(commands)
    _add_compare_command(commands)


def _add_fit_command(commands: Any) -> None:
    parser = add_command(commands, "fit", run_fit, f"fit {EXAMPLE_OPTIONS} --out model")
    _add_data_options(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--method", default=AUTO, help=f"a name or a recipe ({AUTO})")
    parser.add_argument(
        "--seed", type=make_int_parser(0, 2**31), default=0, metavar="K", help="(0)"
    )
    add_flag(parser, "--overwrite", "replace an earlier output in --out")


def _add_predict_command(commands: Any) -> None:
    parser = add_command(commands, "predict", run_predict, "predict --model model --input new.csv")
    parser.add_argument(
        "--model", type=parse_existing_path, required=True, metavar="DIR", help="--out of `fit`"
    )
    parser.add_argument("--input", type=parse_existing_path, required=True)
    parser.add_argument("--method", help="the recipe, if the model uses a custom method")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="trunk=file.py:Class, if the model uses a custom trunk",
    )
    _add_parse_options(parser)
    add_device_option(parser)


def _add_compare_command(commands: Any) -> None:
    example = f"compare {EXAMPLE_OPTIONS} --methods swallowtail,bnet"
    parser = add_command(commands, "compare", run_compare, example)
    _add_data_options(parser)
    parser.add_argument(
        "--methods", type=parse_names, default=DEFAULT_METHODS, help=f"({DEFAULT_METHODS})"
    )
    parser.add_argument("--seeds", type=make_int_parser(1, 100), default=3, metavar="N", help="(3)")
    parser.add_argument(
        "--target-label",
        nargs="?",
        const="",
        metavar="COLUMN",
        help="score on the target's labels in this column (that of --label)",
    )


def _add_data_options(parser: Parser) -> None:
    parser.add_argument(
        "--source",
        type=parse_existing_path,
        required=True,
        help="the labelled data: a table, .svmlight, .npz, .mat, or a directory or list of images",
    )
    parser.add_argument("--label", metavar="COLUMN", help="the source's column or array of labels")
    parser.add_argument(
        "--target",
        type=parse_existing_path,
        required=True,
        help="the unlabelled data, of the same type",
    )
    parser.add_argument(
        "--id",
        type=parse_names,
        default=[],
        metavar="COLUMNS",
        help="copy these to the outputs; do not use them as features",
    )
    parser.add_argument(
        "--ignore", type=parse_names, default=[], metavar="COLUMNS", help="drop these columns"
    )
    parser.add_argument(
        "--scale",
        type=_parse_scale,
        action="append",
        default=[],
        metavar="COLUMN=FACTOR",
        help="multiply the source's column by this to get the target's unit; 1 if it is the same",
    )
    parser.add_argument(
        "--target-prior",
        type=_parse_target_prior,
        action="extend",
        metavar="CLASS=FRACTION,…",
        help="the target's class proportions, if you know them; other classes share the remainder",
    )
    add_flag(parser, "--categorical-label", "each value of a numeric label is a class")
    parser.add_argument(
        "--backbone",
        type=make_option_parser(_parse_backbone),
        metavar="NAME",
        help="a pretrained image or text model: a Hugging Face name or a directory",
    )
    _add_parse_options(parser)
    add_settings_option(parser)
    add_device_option(parser)


def _add_parse_options(parser: Parser) -> None:
    parser.add_argument(
        "--decimal",
        choices=[".", ","],
        metavar="MARK",
        help="the decimal mark, . or , (detected in each file)",
    )
    parser.add_argument(
        "--dates",
        choices=["day-first", "month-first"],
        help="how to parse 03/04/2024 (detected in each file)",
    )


def _parse_scale(text: str) -> tuple[str, float]:
    column, _, factor = text.rpartition("=")
    with suppress(ValueError):
        if column:
            return column, float(factor)
    raise argparse.ArgumentTypeError(f"expected COLUMN=FACTOR, as in weight=2.2046, got {text!r}")


def _parse_target_prior(text: str) -> list[tuple[str, float]]:
    """Return the classes and fractions in `text`. A class's name may contain `,` and `=`."""
    item_pattern = r"(.+?)=\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(?:,|$)"
    if not text or re.sub(item_pattern, "", text):
        raise argparse.ArgumentTypeError(
            f"expected CLASS=FRACTION,…, as in spam=0.1,ham=0.9, got {text!r}"
        )
    return [(name.strip(), float(fraction)) for name, fraction in re.findall(item_pattern, text)]


def _parse_backbone(name: str) -> str:
    check_backbone_name(name)
    return name


def run_fit(options: Options) -> None:
    """Train on a noisily labelled source, predict an unlabelled target, and list suspect labels."""
    check_fit_choices([options.method], options.overrides)
    _check_output_directory(options)
    source, target = _load_domains(options)
    encoded = _encode_domains(source, target, options.method, options)

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Training", total=1)
        result = fit_model(
            encoded,
            options.method,
            options.overrides,
            options.seed,
            options.device,
            lambda fraction_done: progress.update(task, completed=fraction_done),
            target_prior=resolve_target_prior(options.target_prior, encoded, "--target-prior"),
        )
    _check_output_directory(options)  # It may have changed during training.
    noise_rate = write_fit_outputs(result, encoded, source, target, options.out)
    for reason in result.reasons:
        log.info("%s", reason)
    print(f"An estimated {noise_rate:.0%} of the source labels are wrong.")
    print(f"Wrote {', '.join(OUTPUT_FILES)} in {options.out}")


def run_predict(options: Options) -> None:
    """Print a fitted model's predictions for new samples, as CSV."""
    fixed_settings = options.overrides.keys() - {"trunk"}
    if fixed_settings:
        raise UserError(
            f"{min(fixed_settings)!r} was fixed when the model was fitted; "
            "`predict --set` accepts only `trunk`"
        )

    model = load_model(options.model, options.method, options.overrides.get("trunk"))
    schema = model.encoder.columns
    read_options = ReadOptions(schema.feature_names if schema else (), images=not schema)
    data = load_data(options.input, labelled=False, expected=read_options)
    probabilities = model.predict_proba(data.x, _get_parse_options(options), options.device)
    print(format_predictions_csv(model, data, probabilities), end="")


def run_compare(options: Options) -> None:
    """Run several methods on your data, and print their scores as CSV, best first."""
    check_fit_choices(options.methods, options.overrides)
    source, target = _load_domains(options, options.target_label)

    assert source.labels is not None
    target_labels = target.labels
    if target_labels is not None:
        target_labels = match_classes(target_labels, sorted(set(source.labels)), options.target)
    scores = {}
    previous_settings = None
    for method in options.methods:
        encoding_settings: list[object] = [
            get_encoding_settings(method, options.overrides, is_pixel_input)
            for is_pixel_input in (False, True)
        ]
        user_settings = merge_settings(load_fit_recipe(method), options.overrides, False)
        encoding_settings.append(
            make_finetune_settings(user_settings, options.backbone, len(source.labels))
        )
        # Consecutive methods with equal settings reuse one encoding.
        if encoding_settings != previous_settings:
            encoded = _encode_domains(source, target, method, options)
            previous_settings = encoding_settings
        target_prior = resolve_target_prior(options.target_prior, encoded, "--target-prior")
        log.info("Training %s", method)
        scores[method] = score_seeds(
            encoded,
            method,
            options.overrides,
            options.seeds,
            options.device,
            target_labels,
            target_prior,
        )
    print(format_csv(rank_methods(scores)), end="")
    if target_labels is not None:
        log.info("Ranked on target labels (oracle selection), so the best accuracy is optimistic.")


def _check_output_directory(options: Options) -> None:
    directory: Path = options.out
    if directory.exists() and not directory.is_dir():
        raise UserError(f"--out {directory} is a file; give a directory")
    existing = [directory / name for name in OUTPUT_FILES if (directory / name).exists()]
    for input_path in (options.source, options.target):
        if any(map(input_path.samefile, existing)):
            raise UserError(f"an output would replace the input {input_path}; choose another --out")
    if existing and not options.overwrite:
        raise UserError(f"{existing[0]} exists; choose another --out, or give --overwrite")
    check_replaceable(existing)


def _get_parse_options(options: Options) -> ParseOptions:
    return ParseOptions(options.decimal, options.dates)


def _load_domains(
    options: Options, target_label: str | None = None
) -> tuple[LoadedData, LoadedData]:
    """Load the source and the target.

    `target_label` is the target's label column: "" for that of --label, or None to read no labels.
    """
    read_options = ReadOptions(ids=options.id, ignored=options.ignore)
    source = load_data(options.source, True, options.label, read_options).drop_unusable_labels()
    is_target_labelled = target_label is not None
    label_column = target_label or options.label
    target = load_data(
        options.target, is_target_labelled, label_column, read_options.match_source(source)
    )
    return source, target


def _encode_domains(
    source: LoadedData, target: LoadedData, method: str, options: Options
) -> EncodedData:
    assert source.labels is not None
    encoded = encode_data(
        source.x,
        source.labels,
        target.x,
        method,
        options.overrides,
        options.backbone,
        options.id,
        options.ignore,
        _get_parse_options(options),
        options.device,
        dict(options.scale),
    )
    if not options.categorical_label:
        check_label_is_categorical(encoded, "give --categorical-label")
    if encoded.source.ndim == 4:
        retain_freed_memory()
    if encoded.encoder.columns:
        log.info("Read as %s", encoded.encoder.columns.describe())
    return encoded
