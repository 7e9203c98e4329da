"""The commands `results`, `merge`, `pull`, `sweep-file` and `data`."""

__lazy_modules__ = [
    "wudabench.data.download",
    "wudabench.data.registry",
    "wudabench.preprocessing.backbone_files",
    "wudabench.recipes.tables",
    "wudabench.recipes.tasks",
    "wudabench.sweep.wandb",
]

from pathlib import Path
from typing import Any

from wudabench.cli.options import (
    Options,
    add_archive_options,
    add_command,
    add_flag,
    add_store_option,
    parse_names,
)
from wudabench.data.download import get_data_directory
from wudabench.data.registry import DATASETS, DatasetSpec, find_dataset
from wudabench.errors import UserError
from wudabench.preprocessing.backbone_files import find_backbone
from wudabench.recipes.tables import find_table_config
from wudabench.recipes.tasks import get_built_in_suites, load_tasks
from wudabench.results import format_results_csv
from wudabench.store import ResultStore, add_to_archive, read_current_results, read_results
from wudabench.sweep.wandb import format_sweep_file, pull_sweep


def add_store_commands(commands: Any) -> None:
    """Add `results`, `merge`, `pull` and `sweep-file` to the subparsers `commands`."""
    example = "results --store results/store > results.csv"
    parser = add_command(commands, "results", _export_results, example)
    add_store_option(parser, "a directory of results, or an archive")
    add_archive_options(parser, "every result, instead of printing it,")
    add_flag(parser, "--superseded", "also print the results of earlier versions of a run")

    example = "merge other/store reports/runs.jsonl.gz"
    parser = add_command(commands, "merge", _merge_stores, example)
    parser.add_argument("sources", nargs="+", type=Path, help="stores or archives")
    add_store_option(parser, "the destination store")

    parser = add_command(commands, "pull", _pull_results, "pull my-team/wudabench/abc123xy")
    parser.add_argument("sweep", help="ENTITY/PROJECT/SWEEP")
    add_store_option(parser, "the destination store")

    example = "sweep-file 5 --methods mine.yaml"
    parser = add_command(commands, "sweep-file", _print_sweep_file, example)
    parser.add_argument("table", help="the table, as for `wudabench table`")
    parser.add_argument("--profile", default="paper", help="the runs' profile (default: paper)")
    parser.add_argument("--methods", type=parse_names, help="methods to add as columns")


def _export_results(options: Options) -> None:
    """Print a store's results as CSV, with one row per run."""
    if options.archive:
        archived = add_to_archive(read_results(options.store), options.archive, options.prune)
        print(f"{options.archive} contains {len(archived)} results")
    else:
        read = read_results if options.superseded else read_current_results
        print(format_results_csv(read(options.store)), end="")


def _merge_stores(options: Options) -> None:
    """Add the results of other stores or archives to a store."""
    store = ResultStore(options.store)
    for source in options.sources:
        added_count = store.merge(read_results(source))
        print(f"Added {added_count} results from {source}")


def _pull_results(options: Options) -> None:
    """Add the results of a wandb sweep to a store."""
    added_count = ResultStore(options.store).merge(pull_sweep(options.sweep))
    print(f"Added {added_count} results")


def _print_sweep_file(options: Options) -> None:
    """Print a wandb sweep file with one wandb run for each cell of a table."""
    table_config = find_table_config("table", options.table).with_methods(options.methods or [])
    runs = table_config.runs(options.profile, [0], {})
    print(format_sweep_file(table_config.title, runs, table_config.columns), end="")


def add_data_command(commands: Any) -> None:
    """Add `data` to the subparsers `commands`."""
    parser = add_command(commands, "data", _check_or_fetch_data, "data fetch mnist sentiment")
    parser.add_argument("action", choices=["status", "fetch"])
    parser.add_argument(
        "names", nargs="*", help="data sets, task suites such as sentiment, or backbones"
    )


def _check_or_fetch_data(options: Options) -> int:
    """Show which data sets are present and intact, or download some."""
    is_fetch = options.action == "fetch"
    if is_fetch and not options.names:
        raise UserError("`data fetch` requires a name; `wudabench data status` lists them")
    dataset_names, backbone_names = _expand_names(options.names, is_fetch)
    if not options.names:
        dataset_names = [name for name in DATASETS if not name.startswith("toy-")]
    datasets = [find_dataset(name) for name in dict.fromkeys(dataset_names)]

    print(f"Data directory: {get_data_directory()} (WUDABENCH_DATA)")
    exit_status = 0
    for dataset in datasets:
        try:
            state = _check_dataset(dataset, is_fetch)
        except UserError as error:
            state = str(error)
            exit_status = 2
        label = "stand-in" if dataset.stand_in else ""
        print(f"{dataset.name:18} {label:8}  {state}", flush=True)
    if is_fetch:
        for name in dict.fromkeys(backbone_names):
            print(f"{name} is ready in {find_backbone(name).directory}")
    return exit_status


def _expand_names(names: list[str], is_fetch: bool) -> tuple[list[str], list[str]]:
    """Return the data set names and the backbone names that `names` refer to.

    A name that is both a family and a data set stands for the family, which includes the data set.
    """
    dataset_names: list[str] = []
    backbone_names: list[str] = []
    for name in names:
        if name in get_built_in_suites():
            for task in load_tasks(name, "paper"):
                dataset_names += [domain.name for domain in (*task.source.members, task.target)]
                if task.settings.get("backbone"):
                    backbone_names.append(task.settings["backbone"])
        elif "/" in name and is_fetch:
            backbone_names.append(name)
        else:
            dataset_names.append(name)
    return dataset_names, backbone_names


def _check_dataset(dataset: DatasetSpec, is_fetch: bool) -> str:
    """Verify `dataset` and describe its state. With `is_fetch`, obtain its missing files first."""
    missing_files = [file for file in dataset.files if not file.path.exists()]
    if not is_fetch and missing_files:
        state = f"missing. {missing_files[0].remedy}"
        if len(missing_files) > 1:
            state += f", and {len(missing_files) - 1} more"
        return state
    if not is_fetch and not dataset.files:
        return "generated on first use"
    if missing_files and dataset.builder:
        dataset.builder(dataset.paths)
    dataset.fingerprint()
    return "ready"
