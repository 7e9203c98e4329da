"""The commands `table`, `figure`, `all` and `report`."""

__lazy_modules__ = [
    "joblib",
    "wudabench.report.builder",
    "wudabench.report.diagnostics",
    "wudabench.report.figures",
    "wudabench.report.plotting",
    "wudabench.report.published",
    "wudabench.report.query",
    "wudabench.report.selection",
    "wudabench.report.tables",
    "wudabench.report.writers",
]

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from joblib import cpu_count

from wudabench.cli.options import (
    MAX_SEEDS,
    Options,
    add_archive_options,
    add_command,
    add_flag,
    add_grid_options,
    add_launcher_options,
    add_metric_option,
    add_settings_option,
    add_store_option,
    make_int_parser,
    make_option_parser,
    parse_existing_path,
    parse_names,
    select_profile,
)
from wudabench.cli.plans import check_selected_rule, plan_sweep, run_plan
from wudabench.cli.sweep import format_duration, get_exit_status
from wudabench.errors import UserError
from wudabench.recipes.loader import get_built_in_directory
from wudabench.recipes.methods import check_overrides, load_method
from wudabench.recipes.tables import (
    TableConfig,
    check_latex_label,
    find_table_config,
    list_built_in_tables,
    make_grid_table,
    read_table_config,
)
from wudabench.report.builder import make_report
from wudabench.report.diagnostics import draw_logged_curves
from wudabench.report.figures import draw_figure, draw_ranks
from wudabench.report.layout import Layout, Table
from wudabench.report.plotting import RenderedFigure
from wudabench.report.published import limit_to_published_seeds, select_cited_files
from wudabench.report.query import ResultIndex
from wudabench.report.selection import find_rule
from wudabench.report.tables import TableBuilder
from wudabench.report.writers import format_markdown, make_figure_files, make_table_files
from wudabench.results import LOGGED_PREFIX, Result, drop_superseded, format_results_csv
from wudabench.store import SweepStatus, add_to_archive, get_published_archive, read_results
from wudabench.utils.outputs import check_replaceable, write_outputs

log = logging.getLogger("wudabench")
# The help text of --methods.
EXTRA_METHODS_HELP = "additional columns: built-in methods or method recipes"
# The help text of --published.
PUBLISHED_HELP = "use wudabench's published runs and, unless --seeds is given, their seed count"
# The processor time of one seed of Table 1 at `standard`, divided by that at `quick`.
STANDARD_TO_QUICK_RATIO = 12
# The file that `table 1` prints before it trains, relative to reports/.
PUBLISHED_TABLE = "standard/table1.md"


def add_report_commands(commands: Any) -> None:
    """Add `table`, `figure`, `all` and `report` to the subparsers action `commands`."""
    table_help = "1 to 7, a name in tables/, a custom recipe, or grid for --tasks × --methods"
    figure_help = "2, 4, 5, office31, crowd or a recipe"
    for name, function, example, name_help in (
        ("table", run_table_command, "table 1 --profile quick", table_help),
        ("figure", run_figure_command, "figure 4 --profile quick", figure_help),
        ("all", run_all_command, "all --profile smoke", None),
    ):
        parser = add_command(commands, name, function, example)
        if name_help:
            parser.add_argument("name", help=name_help)
        add_flag(parser, "--stand-ins", "use stand-in tasks where the paper's data may be absent")
        add_grid_options(parser, EXTRA_METHODS_HELP)
        if name_help:
            add_flag(parser, "--published", PUBLISHED_HELP)
        _add_output_options(parser)
        add_launcher_options(parser)

    example = "report --store reports/runs.jsonl.gz"
    parser = add_command(commands, "report", run_report_command, example)
    add_store_option(parser, "a directory of results, or an archive")
    _add_output_options(parser)
    parser.add_argument("--methods", type=parse_names, help=EXTRA_METHODS_HELP)
    parser.add_argument(
        "--tables", type=parse_names, default=[], help="recipes of additional tables or figures"
    )
    parser.add_argument(
        "--seeds",
        type=make_int_parser(1, MAX_SEEDS),
        metavar="N",
        help="the maximum number of seeds to show (all that are complete)",
    )
    parser.add_argument(
        "--cited-by",
        type=lambda text: [parse_existing_path(name) for name in parse_names(text)],
        metavar="PATHS",
        help="keep only the page and the outputs that these documents or directories name",
    )
    add_settings_option(parser)
    add_archive_options(parser, "the results that are shown")


def _add_output_options(parser: Any) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("results"),
        metavar="DIR",
        help="the output directory; each profile has a subdirectory (results)",
    )
    parser.add_argument(
        "--select",
        # The lambda defers the lazy import of `find_rule` until the option is given.
        type=make_option_parser(lambda name: find_rule(name)),
        metavar="RULE",
        help="the epoch to score: last, source, information, oracle, or file.py:Class (last)",
    )
    parser.add_argument(
        "--against",
        metavar="METHOD",
        help="the method that the others are tested against (each table's `champion`)",
    )
    add_metric_option(parser, "the metric to show")
    add_flag(parser, "--transpose", "give each method a row of a table, instead of a column")
    parser.add_argument(
        "--caption",
        choices=("short", "full"),
        default="full",
        help="short omits the hardware, versions and departures from the settings (full)",
    )


def _get_layout(options: Options) -> Layout:
    return Layout(options.transpose, options.caption == "short")


# The docstrings of the next four functions are the help texts of their commands.


def run_table_command(options: Options) -> int:
    """Train a table's missing runs, then write it as Markdown, CSV and LaTeX."""
    is_quick_start = options.name == "1" and not options.profile
    if is_quick_start:
        _print_published_table()
    config, status, index = _train_output("table", options)
    if index:
        builder = TableBuilder(config, index, _get_layout(options))
        directory = options.out / index.directory_name
        tables = builder.build_tables()
        print(f"\n{format_markdown(tables[0])}", flush=True)
        # The conditions avoid the slow import of Matplotlib.
        rank_plot = draw_ranks(builder) if builder.ranking else None
        write_outputs(make_table_files(tables, directory, rank_plot))
        for table in tables:
            print(f"Wrote {directory / table.name}.md, .csv and .tex")
        if rank_plot:
            print(f"Wrote {directory / rank_plot.name}.png and .pdf")
        results = index.get_accessed_results()
        if any(name.startswith(LOGGED_PREFIX) for result in results for name in result.curves):
            for figure in draw_logged_curves(results):
                _write_figure(figure, directory)
        if status and is_quick_start and options.profile == "quick":
            print(_describe_standard_profile(status.results, options.workers))
    return get_exit_status(status)


def run_figure_command(options: Options) -> int:
    """Train a figure's missing runs, then write it as PNG and PDF, with a LaTeX caption."""
    config, status, index = _train_output("figure", options)
    if index:
        figure = draw_figure(config, index, _get_layout(options))
        if figure:
            print(f"\n{figure.title}. {figure.caption}\n")
            _write_figure(figure, options.out / index.directory_name)
    return get_exit_status(status)


def run_all_command(options: Options) -> int:
    """Train every table and figure whose data is available, then write the report."""

    def validate(trial_options: Options) -> None:
        plan_sweep(_load_all_configs(trial_options)[:1], trial_options)

    print(select_profile(options, validate), flush=True)
    status = run_plan(plan_sweep(_load_all_configs(options), options), options)
    if status:
        _write_report(status.results, options)
    return get_exit_status(status)


def run_report_command(options: Options) -> None:
    """Write the tables, figures and verdicts for the results in a store. Trains nothing."""
    custom_configs = [read_table_config(Path(name)) for name in options.tables]
    configs = [*list_built_in_tables("paper"), *custom_configs]
    methods = [method for config in configs for method in config.columns]
    methods += options.methods or []
    if options.against:
        methods.append(options.against)
    _check_methods(methods, options)
    results = read_results(options.store)
    if not results:
        raise UserError(f"--store {options.store} holds no results; train some, or name another")
    check_selected_rule(results, options)
    _write_report(results, options, custom_configs)


def train_tables(options: Options) -> list[Table]:
    """Train the missing runs of the `table` command's `options`, and return its tables unwritten.

    The first is the main table. There are none after --dry-run or --debug.
    """
    config, _, index = _train_output("table", options)
    return TableBuilder(config, index, _get_layout(options)).build_tables() if index else []


def _load_config(output_type: str, options: Options) -> TableConfig:
    """Return the config of `options.name`. `output_type` is "table" or "figure"."""
    if output_type == "table" and options.name == "grid":
        if not (options.tasks and options.methods):
            raise UserError("`table grid` needs --tasks and --methods")
        config = make_grid_table(options.tasks, options.noise, options.methods, options.profile)
    else:
        config = find_table_config(output_type, options.name, options.stand_ins)
    if config.kind == "seconds" and options.metric != "accuracy":
        raise UserError(
            f"--metric {options.metric} does not apply to {config.name}, which shows times"
        )
    config = config.with_methods(options.methods or []).with_champion(options.against)
    _check_options([config], options)
    return config


def _load_all_configs(options: Options) -> list[TableConfig]:
    configs = [
        config.with_methods(options.methods or [])
        for config in list_built_in_tables(options.profile)
        if options.stand_ins or not config.is_rendered_variant
    ]
    _check_options(configs, options)
    return configs


def _check_options(configs: Sequence[TableConfig], options: Options) -> None:
    if (options.tasks or options.noise) and configs[0].name != "grid":
        raise UserError(
            "--tasks and --noise apply only to `table grid`; "
            "other outputs take their tasks and noises from their recipes"
        )
    _check_methods([method for config in configs for method in config.columns], options)


def _check_methods(methods: Sequence[str], options: Options) -> None:
    check_overrides(methods, options.overrides)
    for method in dict.fromkeys(methods):
        check_latex_label(load_method(method).latex_label)


def _train_output(
    output_type: str, options: Options
) -> tuple[TableConfig, SweepStatus | None, ResultIndex | None]:
    """Train the missing runs of one table or figure.

    The status and the index are None after --dry-run or --debug.
    """

    def validate(trial_options: Options) -> None:
        plan_sweep([_load_config(output_type, trial_options)], trial_options)

    print(select_profile(options, validate), flush=True)
    config = _load_config(output_type, options)
    published = read_results(get_published_archive()) if options.published else []
    seeds = None
    if published and not options.seeds:
        index = ResultIndex(published, options.profile, options.overrides)
        limited_config = limit_to_published_seeds(config, index)
        if limited_config:
            config = limited_config
            seeds = range(max(row.seeds or 0 for row in config.rows))
        else:
            log.warning("None of these runs is published at the profile %s.", options.profile)
    plan = plan_sweep([config], options, seeds)
    status = run_plan(plan, options, published)
    if not status:
        return config, None, None
    seed_count = len({run.seed for run in plan.runs})
    index = ResultIndex(
        status.results,
        options.profile,
        options.overrides,
        seed_count,
        options.select,
        published,
        options.metric,
    )
    return config, status, index


def _print_published_table() -> None:
    print("Published results, which were not trained on this machine:\n")
    print((get_built_in_directory("reports") / PUBLISHED_TABLE).read_text("utf-8"), flush=True)


def _describe_standard_profile(quick_results: Sequence[Result], workers: int | None) -> str:
    """Return advice on training Table 1 at `standard`, with a time estimate."""
    seed_count = len({result.seed for result in quick_results})
    seconds_per_seed = sum(result.seconds for result in quick_results) / seed_count
    duration = format_duration(
        STANDARD_TO_QUICK_RATIO * seconds_per_seed / (workers or cpu_count())
    )
    return (
        "\nThe `quick` profile shows that training works on this machine. Its networks are too "
        "small to rank the methods; use the published table above for that. To train one seed of "
        "it, run `make table1 PROFILE=standard SEEDS=1`, which downloads MNIST and would take "
        f"about {duration} per seed."
    )


def _write_figure(figure: RenderedFigure, directory: Path) -> None:
    write_outputs(make_figure_files(figure, directory))
    print(f"Wrote {directory / figure.name}.png, .pdf and .tex")


def _write_report(
    results: Sequence[Result], options: Options, custom_configs: Sequence[TableConfig] = ()
) -> None:
    files, shown_results = make_report(
        results,
        options.out,
        options.methods or [],
        options.overrides,
        options.seeds,
        custom_configs,
        options.select,
        options.against,
        options.metric,
        _get_layout(options),
    )
    csv_path = options.out / "results.csv"
    csv_results = drop_superseded(results, {result.key for result in shown_results})
    files[csv_path] = format_results_csv(csv_results).encode()
    if getattr(options, "cited_by", None):
        files = select_cited_files(files, options.out, options.cited_by)
    if getattr(options, "archive", None):
        # Fail before the archive changes if an output cannot be written.
        check_replaceable(path for path, content in files.items() if content)
        archived_results = add_to_archive(shown_results, options.archive, options.prune)
        if files[csv_path]:
            files[csv_path] = format_results_csv(archived_results).encode()
    write_outputs(files)
    if len(shown_results) < len(results):
        log.info(
            "%d of %d results are not shown: no table includes them, they are stale, or "
            "they need the --methods or --set that they were run with.",
            len(results) - len(shown_results),
            len(results),
        )
    lacking_count = sum(result.lacks_metric(options.metric) for result in shown_results)
    if lacking_count:
        log.warning(
            "%d results do not record %s; `table` or `figure` with --metric trains them again.",
            lacking_count,
            options.metric,
        )
    html_path = next(path for path in files if path.suffix == ".html")
    print(f"Wrote {html_path}, with the tables and figures in {html_path.parent}")
