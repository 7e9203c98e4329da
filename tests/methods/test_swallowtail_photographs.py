import numpy as np
import pytest
import scipy.ndimage
import torch

from tests.helpers import CPU, make_smoke_runs
from wudabench.data.datamodule import WudaDataModule
from wudabench.data.feature_store import FeatureStore
from wudabench.data.splits import load_splits
from wudabench.engine.trainer import fit_method
from wudabench.methods.building import build_adapter
from wudabench.methods.swallowtail_teachers import PhotographTeacher
from wudabench.preprocessing.symmetry import is_mirror_symmetric


def make_textures(count, seed):
    """Return smoothed noise, whose distribution is invariant to reflection."""
    noise = np.random.default_rng(seed).normal(size=(count, 12, 12, 3))
    return (128 + 100 * scipy.ndimage.gaussian_filter(noise, (0, 1, 1, 0))).astype(np.uint8)


def load_digits():
    return load_splits(make_smoke_runs("source-only", "mnist-synd")[0]).source.x


def build_swallowtail(domain_pairs, labels, class_count, **overrides):
    """Return Swallowtail and its data, with one run for each (source, target) pair."""
    setup = make_smoke_runs("swallowtail", "synd-mnist", **overrides)[0].setup
    store = FeatureStore([domain for pair in domain_pairs for domain in pair])
    source_indices, target_indices = (
        torch.stack([store.get_indices(domain) for domain in domains])
        for domains in zip(*domain_pairs)
    )
    run_count = len(domain_pairs)
    data = WudaDataModule(
        store,
        source_indices,
        torch.from_numpy(labels).expand(run_count, -1),
        target_indices,
        torch.full((run_count, 3), 128.0),
        class_count,
        [f"test/{run}" for run in range(run_count)],
        setup.settings,
    )
    return build_adapter(setup, data), data


@pytest.mark.parametrize("seed", range(5))
def test_textures_are_mirror_symmetric(seed):
    assert is_mirror_symmetric(make_textures(100, seed), make_textures(100, seed + 10))


def test_blank_images_are_mirror_symmetric():
    assert is_mirror_symmetric(np.zeros((20, 12, 12, 3), np.uint8))


def test_digits_are_mirror_symmetric_only_when_half_are_reflected():
    digits = np.array(load_digits())
    assert not is_mirror_symmetric(digits)
    digits[::2] = digits[::2, :, ::-1]
    assert is_mirror_symmetric(digits)


@pytest.mark.parametrize(
    ("has_digits", "photographs", "expected_steps"),
    [
        (True, None, {"clutter", "standardise", "invert", "jitter"}),
        (True, True, {"standardise"}),
        (False, None, {"flip", "standardise"}),
        (False, False, {"clutter", "standardise", "invert", "jitter"}),
    ],
)
def test_augmentation_follows_the_images_unless_overridden(has_digits, photographs, expected_steps):
    images = np.array(load_digits()) if has_digits else make_textures(200, 0)
    overrides = {"swallowtail.photographs": photographs, "epochs": 1}
    method, data = build_swallowtail([(images, images.copy())], np.arange(200) % 2, 2, **overrides)
    fit_method(method, data, CPU)
    assert set(method.network[0][0].steps) == expected_steps
    assert isinstance(method.teacher, PhotographTeacher) == ("invert" not in expected_steps)


def test_cohort_that_needs_two_teachers_is_rejected():
    pairs = [(images, images.copy()) for images in (np.array(load_digits()), make_textures(200, 0))]
    method, data = build_swallowtail(pairs, np.arange(200) % 2, 2)
    with pytest.raises(ValueError, match="different teachers"):
        fit_method(method, data, CPU)


def test_transition_estimate_does_not_count_a_calibrated_models_mistakes_as_noise():
    generator = torch.Generator().manual_seed(0)
    transition = torch.tensor([[0.8, 0.2, 0.0], [0.0, 0.8, 0.2], [0.2, 0.0, 0.8]])
    images = make_textures(20, 0)
    method, _ = build_swallowtail([(images, images.copy())], np.arange(20) % 3, 3)
    teacher = PhotographTeacher(0.0, False, False)
    for _ in range(400):
        # The most probable class is the true one for only about 70% of these samples.
        logits = 1.5 * torch.randn(1, 500, 3, generator=generator)
        classes = torch.multinomial(logits[0].softmax(dim=1), 1, generator=generator)[:, 0]
        labels = torch.multinomial(transition[classes], 1, generator=generator)[:, 0]
        teacher._compute_source_posteriors(method, logits, torch.eye(3)[labels][None])
    estimate = method.confusion[0] / method.confusion[0].sum(dim=1, keepdim=True)
    torch.testing.assert_close(estimate, transition, atol=0.06, rtol=0)
