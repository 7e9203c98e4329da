"""Building `svhn-recropped`: SVHN's digits, cropped from a public copy of its full images."""

import io
import re
import tarfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import scipy.io
from PIL import Image

from wudabench.data import origins
from wudabench.data.download import DataFile
from wudabench.errors import UserError
from wudabench.utils.filesystem import write_atomically

# The full, uncropped images and their bounding boxes.
ARCHIVE = DataFile(
    f"svhn_recropped/{origins.SVHN_IMAGES_COMMIT}.tar.gz",
    mirrors=origins.SVHN_IMAGES_MIRRORS,
)
# Captures an archive member's directory, split and number.
MEMBER_PATTERN = re.compile(r"[^/]+/(images|annotations)/(train|test)/(\d+)\.(png|xml)")
# The width and height of a cropped digit, in pixels.
CROP_SIZE = 32
# A MAT-file begins with this many bytes of free text, in which SciPy writes the time.
MAT_DESCRIPTION_LENGTH = 116


def build_recropped_svhn(paths: Sequence[Path]) -> None:
    """Download the images, and write the training and test files to `paths`."""
    ARCHIVE.fingerprint()
    try:
        members = _read_archive(ARCHIVE.path)
        for split, path in zip(("train", "test"), paths):
            # The test images are numbered after the training ones; their annotations are not.
            images = members["images", split]
            annotations = members["annotations", split]
            write_atomically(path, _encode_split(images, annotations))
    except UserError:
        raise
    except (tarfile.TarError, EOFError, OSError, ValueError, ElementTree.ParseError) as error:
        raise UserError(f"{ARCHIVE.path} is corrupt ({error}); delete it and retry") from error


def _read_archive(path: Path) -> dict[tuple[str, str], list[bytes]]:
    """Return the files' contents by directory and split, in the order of their numbers."""
    numbered = defaultdict(list)
    with tarfile.open(path, "r|gz") as archive:
        for member in archive:
            match = MEMBER_PATTERN.fullmatch(member.name)
            if match and member.isfile():
                file = archive.extractfile(member)
                assert file
                numbered[match[1], match[2]].append((int(match[3]), file.read()))
    contents = {key: [content for _, content in sorted(files)] for key, files in numbered.items()}
    return defaultdict(list, contents)


def _encode_split(images: list[bytes], annotations: list[bytes]) -> bytes:
    """Return a MAT-file in SVHN's layout, in which the label 10 is the digit 0."""
    crops = []
    labels = []
    for encoded_image, annotation in zip(images, annotations, strict=True):
        image = Image.open(io.BytesIO(encoded_image)).convert("RGB")
        for digit in ElementTree.fromstring(annotation).iter("object"):
            crops.append(_crop_square(image, digit))
            labels.append([int(digit.findtext("name", "")) or 10])
    file = io.BytesIO()
    scipy.io.savemat(file, {"X": np.stack(crops, axis=-1), "y": np.array(labels, np.uint8)})
    file.seek(0)
    file.write(b"MATLAB 5.0 MAT-file".ljust(MAT_DESCRIPTION_LENGTH))
    return file.getvalue()


def _crop_square(image: Image.Image, digit: ElementTree.Element) -> np.ndarray:
    """Return the square around a digit's bounding box, clipped to `image` and resized."""
    names = ("xmin", "ymin", "xmax", "ymax")
    low, high = np.reshape([int(digit.findtext(f"bndbox/{name}", "")) for name in names], (2, 2))
    side = (high - low).max()
    corner = low - (side - (high - low)) // 2
    left, top = np.maximum(corner, 0).tolist()
    right, bottom = np.minimum(corner + side, image.size).tolist()
    crop = image.crop((left, top, right, bottom))
    return np.asarray(crop.resize((CROP_SIZE, CROP_SIZE), Image.Resampling.BICUBIC))
