"""Locating a backbone's files, in a local directory or in a Hugging Face Hub snapshot.

Only safetensors weights and configuration files are used, never code or pickles.
"""

import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import msgspec

from wudabench.errors import MissingDataError, UserError
from wudabench.recipes.loader import hash_json
from wudabench.utils.cache import hash_file

WEIGHTS_PATTERN = "*.safetensors"
TOKENISER_PATTERNS = ("*tokenizer*.json", "*vocab.*", "*.model")
# The files that are downloaded and fingerprinted.
INCLUDED_PATTERNS = (
    WEIGHTS_PATTERN,
    "*.safetensors.index.json",
    "config.json",
    "*/config.json",
    "*processor_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "*sentence_*_config.json",
    *TOKENISER_PATTERNS,
    "*merges.txt",
    "*special_tokens_map.json",
    "*added_tokens.json",
)
# Hidden files and exports for other runtimes, which are skipped.
EXCLUDED_PATTERNS = (".*", "onnx/*", "openvino/*", "coreml/*")


class Architecture(msgspec.Struct, frozen=True):
    """A timm model without its weights: its `name` in timm's registry, and its `arguments`."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Backbone:
    """A pretrained model: its `name` as the user gave it, and the `directory` of its files."""

    name: str
    directory: Path

    def list_files(self, *patterns: str) -> list[str]:
        """Return the sorted relative paths of the files that match any of the glob `patterns`."""
        paths = (path for path in self.directory.rglob("*") if path.is_file())
        return sorted(
            name
            for name in (path.relative_to(self.directory).as_posix() for path in paths)
            if any(fnmatch(name, pattern) for pattern in patterns)
            and not any(fnmatch(name, pattern) for pattern in EXCLUDED_PATTERNS)
        )

    @cached_property
    def _file_hashes(self) -> dict[str, str]:
        names = self.list_files(*INCLUDED_PATTERNS)
        return {name: hash_file(self.directory / name) for name in names}

    @property
    def fingerprint(self) -> str:
        """A hash of the weights and of the preprocessing and pooling configuration."""
        return hash_json(self._file_hashes)

    @property
    def weights_hash(self) -> str:
        """A hash of the weights only."""
        return hash_json([self._file_hashes[name] for name in self.list_files(WEIGHTS_PATTERN)])

    def select_library(
        self, for_text: bool
    ) -> Literal["timm", "transformers", "sentence_transformers"]:
        """Return the library that loads this backbone, for text if `for_text`, else for images."""
        config = self.directory / "config.json"
        try:
            is_timm = config.is_file() and "architecture" in json.loads(config.read_bytes())
        except ValueError as error:
            raise UserError(f"{config} is not valid JSON: {error}") from error
        if for_text:
            if is_timm or not self.list_files(*TOKENISER_PATTERNS):
                raise UserError(
                    f"the backbone {self.name!r} cannot encode text: it has no tokeniser"
                )
            return "sentence_transformers"
        if is_timm:
            return "timm"
        if not self.list_files("*processor_config.json"):
            raise UserError(
                f"the backbone {self.name!r} cannot encode images: it has no preprocessor"
            )
        return "transformers"

    def read_architecture(self, image_size: int) -> Architecture:
        """Return this timm model's architecture, without a classifier, for `image_size` pixels."""
        if self.select_library(for_text=False) != "timm":
            raise UserError(
                "`finetune: true` requires a timm backbone, such as timm/resnet18.a1_in1k, but "
                f"{self.name!r} is in transformers' format"
            )
        config = json.loads((self.directory / "config.json").read_bytes())
        arguments = (config.get("model_args") or {}) | {"num_classes": 0}
        if config.get("pretrained_cfg", config).get("fixed_input_size"):
            arguments["img_size"] = image_size
        return Architecture(config["architecture"], arguments)


def require_library(library: str) -> None:
    """Raise `MissingDataError` unless the optional dependency `library` is installed."""
    if not find_spec(library):
        raise MissingDataError(f'a backbone needs {library}: pip install ".[backbones]"')


def find_backbone(name: str) -> Backbone:
    """Resolve `name`, a directory or a hub repository. Download it only if it is not cached."""
    backbone = Backbone(name, Path(name)) if Path(name).is_dir() else _fetch_from_hub(name)
    if not backbone.list_files(WEIGHTS_PATTERN):
        raise UserError(
            f"the backbone {name!r} has no .safetensors weights; other formats can contain code, "
            "and are not loaded"
        )
    return backbone


def check_backbone_name(name: str) -> None:
    """Raise `UserError` if `name` can only be a path, and is not a directory."""
    is_path = Path(name).is_absolute() or name.startswith(".") or name.count("/") > 1
    if is_path and not Path(name).is_dir():
        raise UserError(f"the backbone {name} is not a directory")


def is_backbone_local(name: str) -> bool:
    """Return whether `find_backbone` would find `name` without a download."""
    return Path(name).is_dir() or bool(find_spec("huggingface_hub") and _find_downloaded(name))


def _get_snapshot(name: str, local_only: bool) -> Backbone:
    from huggingface_hub import snapshot_download

    directory = snapshot_download(
        name,
        local_files_only=local_only,
        allow_patterns=list(INCLUDED_PATTERNS),
        ignore_patterns=list(EXCLUDED_PATTERNS),
    )
    return Backbone(name, Path(directory))


def _find_downloaded(name: str) -> Backbone | None:
    with suppress(OSError, ValueError):
        backbone = _get_snapshot(name, local_only=True)
        if backbone.list_files(WEIGHTS_PATTERN):
            return backbone
    return None


def _fetch_from_hub(name: str) -> Backbone:
    check_backbone_name(name)
    require_library("huggingface_hub")
    backbone = _find_downloaded(name)
    if backbone:
        return backbone
    remedy = "Fetch it once with access to the hub, or pass a directory that contains it"
    variable = _get_offline_variable()
    if variable:
        raise MissingDataError(
            f"the backbone {name!r} is missing and downloads are off ({variable}). {remedy}"
        )
    print(f"Downloading the backbone {name}", file=sys.stderr)
    try:
        return _get_snapshot(name, local_only=False)
    except Exception as error:  # The hub client raises many exception types.
        cause = (str(error).strip() or repr(error)).splitlines()[0][:200]
        raise MissingDataError(
            f"the backbone {name!r} is not a directory, and the download failed ({cause}). {remedy}"
        ) from error


def _get_offline_variable() -> str | None:
    """Return the name of the environment variable that disables downloads, if one is set."""
    from huggingface_hub import is_offline_mode

    if os.environ.get("WUDABENCH_OFFLINE"):
        return "WUDABENCH_OFFLINE"
    return "HF_HUB_OFFLINE" if is_offline_mode() else None
