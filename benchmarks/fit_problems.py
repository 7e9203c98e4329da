"""The problems of `make bench-fit`, and their split into a development and a held-out half."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from mlxtend.data import autompg_data
from sklearn.datasets import load_breast_cancer, load_digits, load_wine, make_classification

from benchmarks.fit_natural_shifts import DEVELOPMENT_SHIFTS, HELD_OUT_SHIFTS
from wudabench.data.noise import inject_label_noise
from wudabench.data.readers import Split, read_annotations, read_dataset
from wudabench.data.registry import DATASETS
from wudabench.data.splits import BYTE_RANGES, to_rgb
from wudabench.preprocessing.backbone_files import find_backbone
from wudabench.preprocessing.backbones import get_cached_features
from wudabench.recipes.tasks import parse_noise

# The backbones of the problems on image and text embeddings.
RESNET = "timm/resnet50.tv_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Problem:
    """A source, a target and the noise of the source's labels.

    Attributes:
        name: The row's name in the printed table.
        load_domains: Returns the source and the target, with their true labels as class indices.
        noise: A noise name such as "S20", or "vote" for the film sentences' crowd labels.
        copy_count: How many near-duplicates of each source sample there are, with the same label.
    """

    name: str
    load_domains: Callable[[], tuple[Split, Split]]
    noise: str
    copy_count: int = 1

    def generate_data(self, seed):
        """Return the noisy source, the mask of its mislabelled samples, and the target."""
        source, target = self.load_domains()
        generator = np.random.default_rng(seed)
        if self.noise == "vote":
            noisy_labels = read_annotations(DATASETS["film-sentences"]).select_labels(
                "vote", generator
            )
        else:
            noisy_labels = inject_label_noise(
                source.y, source.x, source.y.max() + 1, parse_noise(self.noise), generator
            )
        # Users' files are often sorted by label.
        indices = np.argsort(noisy_labels, kind="stable").repeat(self.copy_count)
        x, labels = take_samples(Split(source.x, noisy_labels), indices)
        if self.copy_count > 1:
            x = x + 0.02 * x.std(axis=0) * generator.normal(size=x.shape)
        return Split(x, labels), (noisy_labels != source.y)[indices], target


def take_samples(split, indices):
    x, y = split
    return Split(x.iloc[indices] if isinstance(x, pd.DataFrame) else x[indices], y[indices])


def split_randomly(split, source_size):
    """Return `source_size` random samples of `split` as the source, and the rest as the target."""
    order = np.random.default_rng(0).permutation(len(split.y))
    return take_samples(split, order[:source_size]), take_samples(split, order[source_size:])


def load_dataset(name, sample_count=None, backbone=None):
    """Return the registered data set `name`, optionally subsampled and embedded by `backbone`."""
    x, y = read_dataset(DATASETS[name])[0]
    y = np.unique(y, return_inverse=True)[1]
    if sample_count:
        x, y = split_randomly(Split(x, y), sample_count)[0]
    if backbone:
        return Split(get_cached_features(x, find_backbone(backbone), BYTE_RANGES), y)
    if x.dtype == object:
        return Split(pd.DataFrame({"text": x}), y)
    return Split(to_rgb(x, 32) if x.ndim > 2 else x, y)


def load_sklearn_dataset(load_function):
    return Split(*load_function(return_X_y=True))


def load_uci_digit_images():
    x, y = load_sklearn_dataset(load_digits)
    return Split(to_rgb((x * 255 / 16).astype(np.uint8).reshape(-1, 8, 8), 32), y)


def load_car_domains():
    """Return car models before 1977 and the later ones, labelled by whether they are American."""
    x, mileage = autompg_data()
    cylinders, years, origins = x[:, 0], x[:, 5], x[:, 6]
    names = ["displacement", "horsepower", "weight", "acceleration"]
    table = pd.DataFrame(x[:, 1:5], columns=names).assign(
        mileage=mileage, engine=[f"{int(count)} cylinders" for count in cylinders]
    )
    cars = Split(table, (origins == 1).astype(int))
    return tuple(take_samples(cars, np.flatnonzero(mask)) for mask in (years < 77, years >= 77))


def make_loan_domains():
    """Return two tables whose class depends on two thresholds and a category.

    Most columns are uninformative, and the target has higher incomes.
    """
    generator = np.random.default_rng(3)

    def make_domain(log_income_shift):
        table = pd.DataFrame(generator.normal(size=(2000, 15))).add_prefix("noise")
        table["income"] = generator.lognormal(10 + log_income_shift, 0.6, 2000).round()
        table["age"] = generator.integers(18, 80, 2000)
        table["home"] = generator.choice(["owns", "rents", "lodges", "other"], 2000)
        is_safe = (table.income > 25_000) ^ (table.home == "owns")
        return Split(table, np.where(table.age < 30, 2, is_safe))

    return make_domain(0), make_domain(0.4)


def make_clusters(sample_count, class_count):
    x, y = make_classification(
        sample_count,
        n_features=30,
        n_informative=12,
        n_classes=class_count,
        n_clusters_per_class=3,
        class_sep=1.5,
        flip_y=0,
        random_state=4,
    )
    return Split(x, y)


def apply_label_shift(split, kept_fraction=0.25):
    """Keep only `kept_fraction` of the samples in the upper half of the classes."""
    uniform_draws = np.random.default_rng(1).random(len(split.y))
    is_lower_class = split.y < (split.y.max() + 1) // 2
    return take_samples(split, np.flatnonzero(is_lower_class | (uniform_draws < kept_fraction)))


def drop_upper_classes(split):
    return apply_label_shift(split, kept_fraction=0)


def apply_affine_shift(split, strength=0.5):
    """Give each feature a random gain and offset, whose sizes are set by `strength`."""
    gains, offsets = strength * np.random.default_rng(2).normal(size=(2, split.x.shape[1]))
    return Split(split.x * np.exp(gains / 2) + offsets * split.x.std(axis=0), split.y)


def make_split_loader(load_data, source_size, shift_target=lambda target: target):
    """Return a `Problem.load_domains` that splits one data set and applies `shift_target`."""

    def load_domains():
        source, target = split_randomly(load_data(), source_size)
        return source, shift_target(target)

    return load_domains


def make_pair_loader(
    source_name, target_name, sample_count=None, backbone=None, shift_target=lambda target: target
):
    """Return a `Problem.load_domains` that loads two data sets and applies `shift_target`."""

    def load_domains():
        source = load_dataset(source_name, sample_count, backbone)
        target = load_dataset(target_name, sample_count, backbone)
        return source, shift_target(target)

    return load_domains


load_cancer_table = partial(load_sklearn_dataset, load_breast_cancer)
load_digit_table = partial(load_sklearn_dataset, load_digits)
load_wine_table = partial(load_sklearn_dataset, load_wine)

# The order and the number of each type's problems determine the halves: see `select_problems`.
PROBLEMS_BY_TYPE = {
    "table": [
        Problem("breast cancer, no shift", make_split_loader(load_cancer_table, 300), "S30"),
        Problem("breast cancer, 100 rows", make_split_loader(load_cancer_table, 100), "S20"),
        Problem(
            "breast cancer, label shift",
            make_split_loader(load_cancer_table, 250, apply_label_shift),
            "S20",
        ),
        Problem("wine, 100 rows", make_split_loader(load_wine_table, 100), "P20"),
        Problem("UCI digits, no shift", make_split_loader(load_digit_table, 1000), "none"),
        Problem(
            "UCI digits, near-duplicates",
            make_split_loader(load_digit_table, 400),
            "S30",
            copy_count=4,
        ),
        Problem(
            "UCI digits, affine shift",
            make_split_loader(load_digit_table, 1000, apply_affine_shift),
            "P30",
        ),
        Problem(
            "UCI digits, label and affine shift",
            make_split_loader(
                load_digit_table,
                900,
                lambda target: apply_affine_shift(apply_label_shift(target, 0.15)),
            ),
            "S30",
        ),
        Problem("cars, older → newer", load_car_domains, "S20"),
        Problem("generated rules, mixed columns", make_loan_domains, "S20"),
        Problem(
            "generated clusters, affine shift",
            make_split_loader(partial(make_clusters, 6000, 6), 3000, apply_affine_shift),
            "S20",
        ),
        Problem(
            "generated clusters, 100,000 rows",
            make_split_loader(partial(make_clusters, 120_000, 4), 100_000),
            "P30",
        ),
    ],
    "text": [
        Problem("dvd → electronics, counts", make_pair_loader("dvd", "electronics"), "S30"),
        Problem(
            "kitchen → books, counts, both imbalanced",
            lambda: (
                apply_label_shift(load_dataset("kitchen")),
                apply_label_shift(load_dataset("books")),
            ),
            "S30",
        ),
        Problem(
            "books → kitchen, label shift",
            make_pair_loader("books-text", "kitchen-text", shift_target=apply_label_shift),
            "S20",
        ),
        Problem(
            "kitchen → electronics", make_pair_loader("kitchen-text", "electronics-text"), "none"
        ),
        Problem(
            "electronics, 300 samples, no shift",
            make_split_loader(partial(load_dataset, "electronics-text"), 300),
            "S20",
        ),
        Problem("film sentences → dvd", make_pair_loader("film-sentences", "dvd-text"), "vote"),
    ],
    "images": [
        Problem("svhn-10k → MNIST", make_pair_loader("svhn-10k", "mnist-5k", 3000), "S30"),
        Problem(
            "rendered → MNIST, five classes",
            make_pair_loader(
                "synd-rendered-10k", "mnist-5k", 3000, shift_target=drop_upper_classes
            ),
            "P30",
        ),
        Problem(
            "MNIST, 300 samples, no shift",
            make_split_loader(partial(load_dataset, "mnist-5k", 1300), 300),
            "S20",
        ),
        Problem(
            "MNIST → UCI digits, label shift",
            lambda: (load_dataset("mnist-5k", 2000), apply_label_shift(load_uci_digit_images())),
            "S30",
        ),
    ],
    "embeddings": [
        Problem(
            "Office-Caltech amazon → webcam",
            make_pair_loader("office-amazon", "office-webcam"),
            "S30",
        ),
        Problem(
            "Office-Caltech webcam → amazon",
            make_pair_loader("office-webcam", "office-amazon"),
            "none",
        ),
        Problem(
            "Office-31 amazon → webcam",
            make_pair_loader("office31-amazon", "office31-webcam", None, RESNET),
            "P40",
        ),
        Problem(
            "Office-31 webcam → amazon, 15 classes",
            make_pair_loader(
                "office31-webcam", "office31-amazon", None, RESNET, drop_upper_classes
            ),
            "S40",
        ),
        Problem(
            "books → electronics, MiniLM",
            make_pair_loader("books-text", "electronics-text", 600, MINILM),
            "S30",
        ),
        Problem(
            "dvd → kitchen, MiniLM, label shift",
            make_pair_loader("dvd-text", "kitchen-text", 600, MINILM, apply_label_shift),
            "S20",
        ),
    ],
}


def select_problems(held_out):
    """Yield the input type and the problem for the `held_out` half, or else the development half.

    A fixed permutation halves each type. Adding a problem would change that permutation.
    """
    generator = np.random.default_rng(0)
    for input_type, problems in PROBLEMS_BY_TYPE.items():
        held_out_mask = generator.permutation(len(problems)) % 2 == 1
        for problem, is_held_out in zip(problems, held_out_mask):
            if is_held_out == held_out:
                yield input_type, problem


def select_natural_shifts(held_out):
    """Yield the input type and the problem for each natural shift in one half, as above."""
    for shift in HELD_OUT_SHIFTS if held_out else DEVELOPMENT_SHIFTS:
        input_type = "natural text" if shift.text else "natural table"
        yield input_type, Problem(shift.name, shift.load_domains, "S20")
