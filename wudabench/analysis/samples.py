"""Previews of target samples: a thumbnail, a text, or the fields of a row."""

import base64
import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from PIL import Image

from wudabench.io.images import ImageFiles, Images, decode_images, find_intensity_ranges

# The maximum side of a thumbnail, in pixels.
THUMBNAIL_SIZE = 224
# The number of characters after which a text is truncated.
MAX_TEXT_LENGTH = 600
# The maximum number of a table's columns in a preview.
MAX_COLUMN_COUNT = 30
# The number of a vector's largest entries in a preview.
VECTOR_ENTRY_COUNT = 8


@dataclass(frozen=True)
class Preview:
    """One sample. Only the attributes that suit its type are set."""

    image_uri: str = ""
    # The text itself, or the name of an image's file.
    text: str = ""
    # Pairs of a column's name or a feature's index, and its value.
    fields: list[tuple[str, str]] = field(default_factory=list)


def get_input_type(inputs: Any) -> str:
    """Return "image", "text", "table" or "vector" for `inputs`, the `x` of a raw split."""
    if isinstance(inputs, pd.DataFrame):
        return "table"
    if isinstance(inputs, ImageFiles) or inputs.ndim > 2:
        return "image"
    return "text" if inputs.ndim == 1 else "vector"


def make_previews(inputs: Any, indices: np.ndarray) -> list[Preview]:
    """Return a preview of each sample of `inputs`, the `x` of a raw split, at `indices`."""
    if not len(indices):
        return []
    match get_input_type(inputs):
        case "image":
            return _preview_images(inputs[indices])
        case "text":
            return [Preview(text=_truncate_text(text)) for text in inputs[indices]]
        case "table":
            # As objects, the integers of a row are not converted to floats.
            rows = inputs.iloc[indices].astype(object)
            return [_preview_row(row) for _, row in rows.iterrows()]
        case _:
            return _preview_vectors(inputs, indices)


def encode_data_uri(content: bytes, media_type: str) -> str:
    """Return `content` as a URI that a page can embed."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _preview_images(images: Images) -> list[Preview]:
    ranges, _ = find_intensity_ranges(images, images)
    previews = []
    for index, image in enumerate(decode_images(images, ranges)):
        file_name = images.paths[index].name if isinstance(images, ImageFiles) else ""
        previews.append(Preview(_encode_thumbnail(image), file_name))
    return previews


def _encode_thumbnail(image: Image.Image) -> str:
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    content = io.BytesIO()
    image.save(content, "webp", quality=90)
    return encode_data_uri(content.getvalue(), "image/webp")


def _preview_row(row: pd.Series) -> Preview:
    fields = [
        (str(name), "(missing)" if pd.isna(value) is True else _truncate_text(value))
        for name, value in row.iloc[:MAX_COLUMN_COUNT].items()
    ]
    if len(row) > MAX_COLUMN_COUNT:
        fields.append(("…", f"{len(row) - MAX_COLUMN_COUNT} more columns"))
    return Preview(fields=fields)


def _preview_vectors(inputs: Any, indices: np.ndarray) -> list[Preview]:
    vectors = inputs[indices].toarray() if scipy.sparse.issparse(inputs) else inputs[indices]
    previews = []
    for vector in vectors.astype(float):
        largest = np.argsort(-np.abs(vector), kind="stable")[:VECTOR_ENTRY_COUNT]
        fields = [(f"#{index}", f"{vector[index]:.3g}") for index in largest if vector[index]]
        previews.append(Preview(fields=fields))
    return previews


def _truncate_text(value: object) -> str:
    text = str(value)
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:MAX_TEXT_LENGTH]}…"
