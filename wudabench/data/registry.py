"""The registry of built-in data sets, and the content fingerprints that go into result keys."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from wudabench.data.catalog import list_datasets
from wudabench.data.spec import DatasetSpec
from wudabench.errors import MissingDataError, UserError, make_unknown_name_error
from wudabench.preprocessing.backbone_files import find_backbone, is_backbone_local
from wudabench.recipes.loader import hash_json
from wudabench.recipes.runs import Run
from wudabench.recipes.tasks import Domain
from wudabench.utils.cache import hash_file

# Every built-in data set, by name.
DATASETS = {dataset.name: dataset for dataset in list_datasets()}


def find_dataset(name: str) -> DatasetSpec:
    """Return the built-in data set called `name`, or raise a `UserError`."""
    if name not in DATASETS:
        raise make_unknown_name_error("data set", name, DATASETS)
    return DATASETS[name]


def is_stand_in(domain: Domain) -> bool:
    """Return whether `domain` has a built-in data set that substitutes for real data."""
    return any(not member.train and find_dataset(member.name).stand_in for member in domain.members)


def attach_fingerprints(runs: Sequence[Run]) -> tuple[list[Run], list[MissingDataError]]:
    """Fetch and hash the data of `runs`.

    Returns the runs whose data is available, with `fingerprint` set, and one error for each missing
    data set or backbone.
    """
    hashes: dict[Domain | str, str] = {}
    errors: dict[Domain | str, MissingDataError] = {}

    def try_fingerprint(resource: Domain | str) -> bool:
        if resource not in hashes and resource not in errors:
            try:
                hashes[resource] = _compute_fingerprint(resource)
            except MissingDataError as error:
                errors[resource] = error
        return resource in hashes

    for run in runs:
        _check_corruptible(run)
    ready_runs = []
    for run in runs:
        # Try every domain, so that all are reported. A backbone is fetched only if all exist.
        domains = (*run.task.source.members, run.task.target)
        missing_domains = [domain for domain in domains if not try_fingerprint(domain)]
        if missing_domains:
            continue
        run_hashes = [hashes[domain] for domain in domains]
        backbone = run.setup.settings.backbone
        if backbone:
            if not try_fingerprint(backbone):
                continue
            run_hashes.append(hashes[backbone])
        ready_runs.append(replace(run, fingerprint=hash_json(run_hashes)))
    return ready_runs, list(errors.values())


def _check_corruptible(run: Run) -> None:
    """Raise if `run` corrupts a built-in source that, whatever its stand-in, is not images."""
    if not run.noise.corruption_rate:
        return
    for domain in run.task.declared_sources:
        if not domain.train and not find_dataset(domain.name).holds_images:
            raise UserError(
                f"the noise {str(run.noise)!r} corrupts images, but {domain.name!r}, the source of "
                f"{run.task.name}, has no images; use a label noise such as S{run.noise.percent:g}"
            )


def compute_task_fingerprint(source: Domain, target: Domain, backbone: str | None) -> str:
    """Return the `Run.fingerprint` of `source`, `target` and `backbone`. It may download."""
    resources = (*source.members, target, backbone)
    return hash_json([_compute_fingerprint(resource) for resource in resources if resource])


def find_local_fingerprint(source: Domain, target: Domain, backbone: str | None) -> str | None:
    """Return `compute_task_fingerprint` of the arguments, or None if a file is not on disk."""
    paths = []
    for domain in (*source.members, target):
        paths += [Path(file) for file in (domain.train, domain.test, domain.noisy_file) if file]
        if not domain.train:
            paths += find_dataset(domain.name).paths
    if not all(path.exists() for path in paths) or (backbone and not is_backbone_local(backbone)):
        return None
    return compute_task_fingerprint(source, target, backbone)


def _compute_fingerprint(resource: Domain | str) -> str:
    """Hash a domain's files or, if `resource` is a string, the backbone of that name."""
    if isinstance(resource, str):
        return find_backbone(resource).fingerprint
    return _compute_domain_fingerprint(resource)


def _compute_domain_fingerprint(domain: Domain) -> str:
    if domain.train:
        from wudabench.data.user_tasks import hash_user_domain

        data_hash = hash_user_domain(domain)
    else:
        data_hash = find_dataset(domain.name).fingerprint()
    if not domain.noisy_file:
        return data_hash
    if not Path(domain.noisy_file).is_file():
        raise UserError(f"the `noisy_file` of {domain.name!r}, {domain.noisy_file}, does not exist")
    return hash_json([data_hash, hash_file(Path(domain.noisy_file))])
