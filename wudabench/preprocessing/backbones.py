"""Feature extraction with a pretrained backbone, and a content-addressed cache of the features.

The backbone's library does the preprocessing and, where it can, the pooling.
"""

import hashlib
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from wudabench.errors import UserError
from wudabench.io.images import IntensityRanges, decode_images, hash_images
from wudabench.preprocessing.backbone_files import Backbone, require_library
from wudabench.recipes.loader import hash_json
from wudabench.recipes.runs import BACKBONE_REVISION
from wudabench.utils.cache import (
    get_cache_directory,
    load_cached_arrays,
    save_cached_arrays,
)
from wudabench.utils.filesystem import lock_path

# Loader arguments that forbid running a model's code and downloading further files.
SAFE_LOAD_OPTIONS: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
# Images per batch. On a CPU, a small batch stays in the processor cache.
CPU_IMAGE_BATCH_SIZE = 8
GPU_IMAGE_BATCH_SIZE = 64
# Texts per call: enough for the library to group them by length.
TEXT_BATCH_SIZE = 256

CPU = torch.device("cpu")
_feature_device = ContextVar("device", default=CPU)


@dataclass(frozen=True)
class LoadedBackbone:
    """`preprocess` takes one image or text. `encode` maps its results to [sample, feature]."""

    preprocess: Callable[[Any], Any]
    encode: Callable[[list[Any]], Tensor]


@contextmanager
def use_feature_device(device: torch.device) -> Iterator[None]:
    """Run `extract_features` on `device` within this context. The default is the CPU."""
    token = _feature_device.set(device)
    try:
        yield
    finally:
        _feature_device.reset(token)


def get_cached_features(samples: Any, backbone: Backbone, ranges: IntensityRanges) -> np.ndarray:
    """Return `extract_features(samples, backbone, ranges)` through the on-disk cache.

    The key hashes the set of samples and the backbone's files, so reordered or repeated samples
    also hit the cache.
    """
    hashes, first_indices, inverse = np.unique(
        _hash_samples(samples), return_index=True, return_inverse=True
    )
    key = hash_json([BACKBONE_REVISION, backbone.fingerprint, ranges, hashes.tolist()])
    path = get_cache_directory() / "features" / f"{key}.safetensors"
    # A populated cache may be read-only, so the lock is taken only on a miss.
    arrays = load_cached_arrays(path)
    if not arrays:
        with lock_path(path):
            arrays = load_cached_arrays(path)
            if not arrays:
                arrays = {"features": extract_features(samples[first_indices], backbone, ranges)}
                save_cached_arrays(arrays, path)
    return arrays["features"][inverse]


def extract_features(samples: Any, backbone: Backbone, ranges: IntensityRanges) -> np.ndarray:
    """Return the float32 features [sample, feature] that `backbone` computes.

    `samples` are images, decoded with `ranges`, or an object array of texts.
    """
    device = _feature_device.get()
    is_text = _is_text(samples)
    is_format_1 = ranges is None and not is_text
    model = load_backbone(backbone, backbone.fingerprint, is_text, device, is_format_1)
    image_batch_size = CPU_IMAGE_BATCH_SIZE if device == CPU else GPU_IMAGE_BATCH_SIZE
    batch_size = TEXT_BATCH_SIZE if is_text else image_batch_size

    def preprocess_sample(index: int) -> Any:
        if is_text:
            return model.preprocess(samples[index])
        return model.preprocess(next(decode_images(samples[index : index + 1], ranges)))

    outputs = []
    interval = 0.1 if sys.stderr.isatty() else 60
    progress = tqdm(desc=f"Features on {device}", total=len(samples), delay=2, mininterval=interval)
    with progress, ThreadPoolExecutor(torch.get_num_threads()) as pool, torch.inference_mode():
        all_indices = range(len(samples))
        pending = pool.map(preprocess_sample, all_indices[:batch_size])
        for end in range(batch_size, len(samples) + batch_size, batch_size):
            batch = list(pending)
            # The threads decode the next batch while the model runs.
            pending = pool.map(preprocess_sample, all_indices[end : end + batch_size])
            outputs.append(model.encode(batch).float().cpu().numpy())
            progress.update(len(batch))
    features = np.concatenate(outputs)
    if not np.isfinite(features).all():
        raise UserError(f"the backbone {backbone.name!r} returned features that are not finite")
    return features


@lru_cache(maxsize=1)
def load_backbone(
    backbone: Backbone, fingerprint: str, for_text: bool, device: torch.device, is_format_1: bool
) -> LoadedBackbone:
    """Load a model, and keep the most recent one in memory.

    Args:
        backbone: The model's files.
        fingerprint: Their hash. As part of the cache key, it forces a reload if they change.
        for_text: Whether the inputs are texts rather than images.
        device: The device to run on.
        is_format_1: Whether to pool as saved models of format 1 did.
    """
    library = backbone.select_library(for_text)
    require_library(library)
    directory = str(backbone.directory)
    with explain_load_errors(backbone.name), torch.random.fork_rng(devices=[]):
        if library == "timm":
            return _load_timm_model(directory, device)
        _silence_transformers()
        if for_text:
            return _load_sentence_model(directory, device)
        return _load_transformers_image_model(directory, device, is_format_1)


@contextmanager
def explain_load_errors(name: str) -> Iterator[None]:
    """Convert an error in loading the backbone `name` to a `UserError`."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Each library raises different exception types on a corrupt model.
        cause = (str(error).strip() or repr(error)).splitlines()[0][:200]
        raise UserError(f"cannot load the backbone {name!r}: {cause}") from error


def _load_timm_model(directory: str, device: torch.device) -> LoadedBackbone:
    import timm

    model: Any = timm.create_model(f"local-dir:{directory}", pretrained=True, num_classes=0)
    model.eval().to(device, memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return LoadedBackbone(transform, lambda images: model(torch.stack(images).to(device)))


def _load_sentence_model(directory: str, device: torch.device) -> LoadedBackbone:
    from sentence_transformers import SentenceTransformer

    options = {"use_safetensors": True, "dtype": torch.float32}
    model = SentenceTransformer(
        directory, device=str(device), model_kwargs=options, **SAFE_LOAD_OPTIONS
    )
    return LoadedBackbone(
        str, lambda texts: model.encode(texts, convert_to_tensor=True, show_progress_bar=False)
    )


def _load_transformers_image_model(
    directory: str, device: torch.device, is_format_1: bool
) -> LoadedBackbone:
    """Load an image model in the transformers format, which timm cannot read."""
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(directory, **SAFE_LOAD_OPTIONS)
    model, loading_info = AutoModel.from_pretrained(
        directory,
        use_safetensors=True,
        dtype=torch.float32,
        output_loading_info=True,
        **SAFE_LOAD_OPTIONS,
    )
    model.eval().to(device)
    # A classifier's checkpoint has no pooler, and transformers initialises a random one.
    missing_keys = [key for key in loading_info["missing_keys"] if "mask_token" not in key]
    missing_required_keys = [key for key in missing_keys if "pooler" not in key]
    if missing_required_keys and not is_format_1:
        raise ValueError(f"its files have no weights for {min(missing_required_keys)}")
    use_pooler = not (is_format_1 or missing_keys)
    has_class_token = any("cls_token" in name for name, _ in model.named_parameters())
    disable_masking = model.config.model_type == "vit_mae" and not is_format_1
    if disable_masking:
        model.config.mask_ratio = 0.0

    def encode_images(images: list[Any]) -> Tensor:
        inputs = dict(processor(images=images, return_tensors="pt").to(device))
        if disable_masking:  # Without sorted noise, ViT-MAE still shuffles the patches randomly.
            patches = torch.arange(model.embeddings.patch_embeddings.num_patches, device=device)
            inputs["noise"] = patches.expand(len(images), -1)
        output = getattr(model, "get_image_features", model)(**inputs)
        if use_pooler and output.get("pooler_output") is not None:
            return output["pooler_output"].flatten(1)
        hidden = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean(dim=(2, 3))
        return hidden[:, 0] if has_class_token or is_format_1 else hidden.mean(dim=1)

    return LoadedBackbone(lambda image: image, encode_images)


def _silence_transformers() -> None:
    from transformers import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()


def _is_text(samples: Any) -> bool:
    return isinstance(samples, np.ndarray) and samples.dtype == object


def _hash_samples(samples: Any) -> list[str]:
    if _is_text(samples):
        return [hashlib.sha256(text.encode(errors="replace")).hexdigest() for text in samples]
    return hash_images(samples)
