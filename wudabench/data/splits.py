"""A task's splits with their true labels, subsampled and encoded as the settings require."""

import logging
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import scipy.sparse
from PIL import Image

from wudabench.data.corruption import (
    apply_corruption,
    corrupt_images,
    corrupt_toy_features,
    require_images,
)
from wudabench.data.noise import Annotations
from wudabench.data.partition import (
    TaskSplits,
    hold_out_samples,
    subsample,
    subsample_annotations,
    unbalance_classes,
)
from wudabench.data.pooling import describe_inputs, pool_annotations, pool_splits
from wudabench.data.readers import Split, read_annotations, read_dataset
from wudabench.data.registry import compute_task_fingerprint, find_dataset
from wudabench.errors import UserError
from wudabench.io.images import ImageFiles, find_intensity_ranges, load_pixels
from wudabench.io.pixel_cache import load_cached_pixels
from wudabench.preprocessing.backbone_files import find_backbone
from wudabench.preprocessing.features import WeightingScheme, apply_token_weights, fit_token_weights
from wudabench.recipes.runs import Run
from wudabench.recipes.tasks import Domain, has_user_data, has_user_files

log = logging.getLogger("wudabench")

# The source's splits, the target's splits, and any annotations of the source. Each domain has its
# training split, then any test split.
type TaskData = tuple[list[Split], list[Split], Annotations | None]

# The intensity range of the built-in images, which are all 8-bit.
BYTE_RANGES = {"bytes": (0.0, 255.0)}


@dataclass(frozen=True)
class InputOptions:
    """What determines a data set's inputs.

    Args:
        backbone: The setting `backbone`, whether it is frozen or fine-tuned.
        image_size: The side of a decoded image.
        finetune: Whether the inputs are pixels for a pretrained trunk.
        max_samples: The maximum size of a split.
        is_raw: Whether to leave the samples as they are read from the files.
        is_corrupted: Whether to corrupt every source image.
    """

    backbone: str | None
    image_size: int
    finetune: bool
    max_samples: int | None
    is_raw: bool
    is_corrupted: bool = False


def load_splits(run: Run) -> TaskSplits:
    """Return the splits of the task of `run`, with any images that its noise corrupts.

    They are cached, and must not be modified.
    """
    return _load_run_splits(run, is_raw=False)


def load_raw_splits(run: Run) -> TaskSplits:
    """Return the samples of `load_splits(run)`, in the same order, before they are encoded.

    Each `x` is `ImageFiles`, an array of images, an object array of texts, a DataFrame or a matrix.
    """
    return _load_run_splits(run, is_raw=True)


def _load_run_splits(run: Run, is_raw: bool) -> TaskSplits:
    settings = run.setup.settings
    task = run.task
    options = InputOptions(
        settings.backbone, settings.decoded_image_size, settings.finetune, settings.max_rows, is_raw
    )
    load_task = partial(
        _load_task,
        task.source,
        task.target,
        task.unbalanced,
        settings.holdout,
        settings.word_weights,
        run.fingerprint,
    )
    splits = load_task(options)
    if run.noise.corruption_rate:
        corrupted_splits = load_task(replace(options, is_corrupted=True))
        splits = apply_corruption(splits, corrupted_splits, run.noise, run.random_key)
    if run.noise.is_real:
        if not splits.annotations:
            raise UserError(
                f"the noise {str(run.noise)!r} requires human annotations, but {task.name} has "
                "none; set `noisy` or `noisy_file` for each data set of its source in a task recipe"
            )
        splits.annotations.check_noise_type(run.noise.type, task.source.name)
    if run.setup.method.trains_on != "clean-target":
        return splits
    if splits.test is splits.target:
        raise UserError(
            f"{run.setup.method.name} cannot run on {task.name}: it has `trains_on: clean-target`, "
            "and the target has no test split to score it on"
        )
    empty_split = splits.target.take(slice(0))
    return replace(
        splits,
        source=splits.target,
        held_out=empty_split,
        annotations=None,
        held_out_annotations=None,
    )


@lru_cache(maxsize=32)
def _load_task(
    source: Domain,
    target: Domain,
    unbalanced: bool,
    holdout: float | None,
    scheme: WeightingScheme | None,
    fingerprint: str,
    options: InputOptions,
) -> TaskSplits:
    names_by_label: dict[Any, str] = {}
    if has_user_data(source, target):
        sources, targets, annotations = _read_user_inputs(source, target, options, scheme)
        targets = [subsample(split, options.max_samples) for split in targets]
        scheme = None  # The encoder has applied it.
    else:
        sources, targets, annotations = _read_built_in_task(source, target, options)
        names_by_label |= find_dataset(target.name).class_names
    if has_user_files(source) or options.backbone:
        _check_fingerprint(source, target, options.backbone, fingerprint)
    sources = [subsample(split, options.max_samples) for split in sources]

    all_labels = [split.y for split in (*sources, *targets)]
    if annotations:
        all_labels.append(annotations.labels)
    classes = np.unique(np.concatenate(all_labels))
    sources = [Split(x, np.searchsorted(classes, y)) for x, y in sources]
    targets = [Split(x, np.searchsorted(classes, y)) for x, y in targets]
    if annotations:
        annotations = subsample_annotations(annotations.encode_labels(classes), options.max_samples)

    if unbalanced:
        targets = [unbalance_classes(split, len(classes)) for split in targets]
    if scheme and not options.is_raw and scipy.sparse.issparse(sources[0].x):
        weights = fit_token_weights(sources[0].x, targets[0].x, scheme)
        sources = [Split(apply_token_weights(x, weights, scheme), y) for x, y in sources]
        targets = [Split(apply_token_weights(x, weights, scheme), y) for x, y in targets]

    train, held_out, *annotation_pair = hold_out_samples(sources, annotations, holdout, source.name)
    class_names = tuple(names_by_label.get(label, str(label)) for label in classes.tolist())
    return TaskSplits(
        train,
        held_out,
        targets[0],
        targets[-1],
        len(classes),
        *annotation_pair,
        class_names=class_names,
    )


def _read_user_inputs(
    source: Domain, target: Domain, options: InputOptions, scheme: WeightingScheme | None
) -> TaskData:
    from wudabench.data.user_tasks import read_raw_splits

    if not options.is_raw:
        settings = options.backbone, options.image_size, scheme, options.finetune
        return read_user_task(source, target, *settings, options.is_corrupted)
    sources, targets, annotations, _ = read_raw_splits(source, target)
    if options.is_corrupted:
        sources = _corrupt_user_splits(sources, targets[0], source.name)
    return sources, targets, annotations


def _corrupt_user_splits(sources: list[Split], target: Split, name: str) -> list[Split]:
    require_images(sources[0].x, name, "`F` or `M` noise")
    ranges, _ = find_intensity_ranges(sources[0].x, target.x)
    return [Split(corrupt_images(x, ranges), y) for x, y in sources]


def read_user_task(
    source: Domain,
    target: Domain,
    backbone: str | None,
    image_size: int,
    scheme: WeightingScheme | None,
    finetune: bool = False,
    is_corrupted: bool = False,
) -> TaskData:
    """Read and encode a user's files as `wudabench fit` does.

    `backbone`, `image_size`, the token weighting `scheme` and `finetune` configure the encoder. It
    is fitted on the original samples, even if `is_corrupted` replaces the source's images.
    """
    from wudabench.data.user_tasks import read_raw_splits
    from wudabench.preprocessing.encoder import Encoder, get_input_type

    sources, targets, annotations, annotation_columns = read_raw_splits(source, target)
    encoder = Encoder(
        get_input_type(sources[0].x),
        image_size=image_size,
        backbone=None if finetune else backbone,
        word_weights=scheme or "tfidf",
        finetune=finetune,
    )
    train_inputs = encoder.fit_transform(sources[0].x, targets[0].x, ignore=annotation_columns)
    for column, factor in encoder.unit_candidates.items():
        log.warning(
            "The column %r is about %.3g times as large in %s. It is not rescaled.",
            *(column, factor, target.name),
        )
    if is_corrupted:
        assert encoder.source_encoder
        sources = _corrupt_user_splits(sources, targets[0], source.name)
        encoder.source_encoder.ranges = BYTE_RANGES
        train_inputs = encoder.transform_source(sources[0].x), train_inputs[1]
    source_tests = [Split(encoder.transform_source(x), y) for x, y in sources[1:]]
    target_tests = [
        Split(encoder.resolve_format(x).transform(x, cache=True), y) for x, y in targets[1:]
    ]
    source_splits = [Split(train_inputs[0], sources[0].y), *source_tests]
    target_splits = [Split(train_inputs[1], targets[0].y), *target_tests]
    return source_splits, target_splits, annotations


def _read_built_in_task(source: Domain, target: Domain, options: InputOptions) -> TaskData:
    source_names = [member.name for member in source.members]
    sources = pool_splits(
        source_names, [_read_built_in_splits(name, options) for name in source_names]
    )
    targets = _read_built_in_splits(target.name, replace(options, is_corrupted=False))
    annotations = pool_annotations(
        [_read_built_in_annotations(member, options.max_samples) for member in source.members]
    )
    if options.is_raw:
        return sources, targets, annotations
    if sources[0].x.dtype == object and targets[0].x.dtype == object:
        from wudabench.preprocessing.schema import make_token_counter

        count_tokens = make_token_counter(sources[0].x, targets[0].x)
        sources = [Split(count_tokens(x), y) for x, y in sources]
        targets = [Split(count_tokens(x), y) for x, y in targets]
    if len({(x.shape[1:], scipy.sparse.issparse(x)) for x, _ in (*sources, *targets)}) > 1:
        raise UserError(
            "a task's source and target must have the same input type and shape, got "
            f"{describe_inputs(sources[0].x)} for {source.name!r} and "
            f"{describe_inputs(targets[0].x)} for {target.name!r}"
        )
    return sources, targets, annotations


@lru_cache(maxsize=8)
def _read_built_in_splits(name: str, options: InputOptions) -> list[Split]:
    """Return a data set's splits, with images resized or with the backbone's features.

    Without a backbone, text is left as it is, because the vocabulary depends on both domains.
    """
    dataset = find_dataset(name)
    splits = [subsample(split, options.max_samples) for split in read_dataset(dataset)]
    inputs = splits[0].x
    if options.is_corrupted and dataset.format == "generate_toy_features":
        splits = [Split(corrupt_toy_features(x), y) for x, y in splits]
    elif options.is_corrupted:
        require_images(inputs, name, "`F` or `M` noise")
        splits = [Split(corrupt_images(x, BYTE_RANGES), y) for x, y in splits]
    if options.is_raw:
        return splits
    backbone, image_size = options.backbone, options.image_size
    if options.finetune:
        require_images(inputs, name, "`finetune: true`")
        return [Split(load_cached_pixels(x, image_size, BYTE_RANGES), y) for x, y in splits]
    if backbone:
        from wudabench.preprocessing.backbones import get_cached_features

        if getattr(inputs, "ndim", None) == 2:
            raise UserError(
                f"`backbone` is {backbone!r}, which needs images or text, "
                f"but {name} has feature vectors; set backbone=None"
            )
        model = find_backbone(backbone)
        return [Split(get_cached_features(x, model, BYTE_RANGES), y) for x, y in splits]
    if isinstance(inputs, ImageFiles):
        return [Split(load_pixels(x, image_size, BYTE_RANGES), y) for x, y in splits]
    return [Split(to_rgb(x, image_size) if x.ndim > 2 else x, y) for x, y in splits]


def _read_built_in_annotations(domain: Domain, max_samples: int | None) -> Annotations | None:
    """Return the user's annotations of a built-in data set, or else those that it includes."""
    dataset = find_dataset(domain.name)
    annotations: Annotations | None
    if domain.noisy or domain.noisy_file:
        from wudabench.data.user_tasks import read_user_annotations

        train = read_dataset(dataset)[0]
        annotations = read_user_annotations(domain, train.x, train.y)[0]
    else:
        annotations = read_annotations(dataset)
    return annotations and subsample_annotations(annotations, max_samples)


def _check_fingerprint(
    source: Domain, target: Domain, backbone: str | None, fingerprint: str
) -> None:
    """Raise if the files no longer match `fingerprint`, which was computed as the sweep began."""
    if fingerprint and fingerprint != compute_task_fingerprint(source, target, backbone):
        backbone_clause = f" or the backbone {backbone!r}" if backbone else ""
        raise UserError(
            f"the files of {source.name!r} or {target.name!r}{backbone_clause} "
            "changed during the sweep; start it again"
        )


def to_rgb(images: np.ndarray, size: int) -> np.ndarray:
    """Resize uint8 `images` bilinearly to [sample, size, size, 3], repeating a grey channel."""
    if images.shape[1:3] != (size, size):
        resized = (
            Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR)
            for image in images
        )
        images = np.stack([np.asarray(image) for image in resized])
    return images if images.ndim == 4 else np.broadcast_to(images[..., None], (*images.shape, 3))
