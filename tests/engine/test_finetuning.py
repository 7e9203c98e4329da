"""Fine-tuning a tiny timm backbone, in sweeps and in `fit`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.gpu.conftest import gpu  # noqa: F401
from tests.helpers import CPU, make_smoke_runs, train_module
from wudabench import WudaClassifier
from wudabench.data.cohorts import load_cohort
from wudabench.data.splits import load_splits
from wudabench.engine.cohort_training import RunDirectories, train_cohort
from wudabench.engine.saved_runs import load_saved_run
from wudabench.errors import UserError
from wudabench.methods.building import build_adapter
from wudabench.networks.pretrained import NORMALISATION_BUFFERS, FineTunedBody
from wudabench.recipes.runs import expand_grid

timm = pytest.importorskip("timm")

TASK = "office31-finetune-amazon-webcam"
MEAN = np.array([0.2, 0.5, 0.7], np.float32)
STD = np.array([0.1, 0.2, 0.4], np.float32)
RESNET_ARGUMENTS = {"channels": [4, 4, 4, 8], "stem_width": 4}
SETTINGS = {"network": "shallow", "widths": [12], "image_size": 14, "epochs": 2, "max_rows": 60}
TRUNK_SOURCE = """
import timm
from torch import nn

class Trunk(nn.Sequential):
    def __init__(self):
        super().__init__(timm.create_model("local-dir:{}", pretrained=True, num_classes=0))
"""
QUICK_METHODS = ["bnet", "shot"]
# Methods with several trunks, a teacher or two stages.
SLOW_METHODS = [
    pytest.param(name, marks=pytest.mark.slow)
    for name in ("co-teaching", "gearnet", "swallowtail", "rda")
]


def save_backbone(directory, name="test_resnet", arguments=RESNET_ARGUMENTS):
    torch.manual_seed(0)
    statistics = {"mean": MEAN.tolist(), "std": STD.tolist()}
    model = timm.create_model(name, pretrained_cfg_overlay=statistics, **arguments)
    timm.models.save_for_hf(model, directory, model_args=arguments, safe_serialization=True)
    return str(directory)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("backbone"))


def load_reference(backbone):
    return timm.create_model(f"local-dir:{backbone}", pretrained=True, num_classes=0)


def make_runs(method, backbone, **overrides):
    settings = SETTINGS | {"finetune": True, "backbone": backbone} | overrides
    return make_smoke_runs(method, TASK, **settings)


def make_trunk_runs(backbone, directory, **overrides):
    Path(directory, "trunk.py").write_text(TRUNK_SOURCE.format(backbone))
    trunk = f"{directory}/trunk.py:Trunk"
    return make_runs("source-only", None, trunk=trunk, **overrides)


def normalise_images(pixels):
    return torch.from_numpy((pixels / np.float32(255) - MEAN) / STD).permute(0, 3, 1, 2)


def get_bodies(module):
    return [layer for layer in module.modules() if isinstance(layer, FineTunedBody)]


@pytest.mark.parametrize("case", ["batched", "plain", "trunk", "fine-tuned trunk"])
def test_backbone_gets_the_centre_crop_in_its_own_normalisation(case, backbone, tmp_path):
    if "trunk" in case:
        (run,) = make_trunk_runs(backbone, tmp_path, finetune=case != "trunk")
    else:
        (run,) = make_runs("source-only" if case == "batched" else "shot", backbone)
    data, _ = load_cohort([run])
    data.move_to(CPU)
    trunk = build_adapter(run.setup, data).lightning_module.encoder[:2].eval()
    inputs = data.inputs(data.target.rows)
    actual = trunk(inputs[0]) if case == "plain" else trunk(inputs)[0]
    pixels = load_splits(run).target.x
    pixels = pixels if case == "trunk" else pixels[:, 1:15, 1:15]
    assert pixels.shape[1:] == (14, 14, 3)
    torch.testing.assert_close(actual, load_reference(backbone).eval()(normalise_images(pixels)))


@pytest.mark.parametrize("name", [*QUICK_METHODS, *SLOW_METHODS])
def test_method_trains_every_backbone_and_resumes_exactly(name, backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_CHECKPOINT_SECONDS", "0")
    runs = make_runs(name, backbone, epochs=6 if name == "co-teaching" else 2, weight_decay=0)
    directories = RunDirectories(tmp_path, tmp_path, [tmp_path / "saved"])
    (metrics,) = train_cohort(runs, CPU, directories)
    expected = load_saved_run(tmp_path / "saved")
    assert (tmp_path / "method.ckpt").exists() and not metrics.diverged
    train_cohort(runs, CPU, directories)
    torch.testing.assert_close(
        load_saved_run(tmp_path / "saved").weights, expected.weights, rtol=0, atol=0
    )
    network = expected.network()
    actual = network.probabilities(load_splits(runs[0]).test.x)
    np.testing.assert_allclose(actual, expected.probabilities, atol=1e-5)
    initial_weight = load_reference(backbone).conv1[0].weight
    bodies = get_bodies(network.module)
    assert bodies and not any(body.model.conv1[0].weight.equal(initial_weight) for body in bodies)


def test_zero_backbone_rate_freezes_its_weights(backbone):
    (body,) = get_bodies(train_module(make_runs("dann", backbone, backbone_lr_scale=0)))
    expected = dict(load_reference(backbone).named_parameters())
    torch.testing.assert_close(dict(body.model.named_parameters()), expected, rtol=0, atol=0)


def test_batch_norm_statistics_cover_every_chunk(backbone):
    (run,) = make_runs("source-only", backbone, max_rows=192)
    data, _ = load_cohort([run])
    data.move_to(CPU)
    method = build_adapter(run.setup, data)
    method.data = data
    method.update_bn_statistics(data.target)
    pixels = load_splits(run).target.x[:, 1:15, 1:15]
    activations = load_reference(backbone).conv1[0](normalise_images(pixels))
    norm = get_bodies(method)[0].model.conv1[1]
    torch.testing.assert_close(norm.running_mean, activations.mean((0, 2, 3)))
    torch.testing.assert_close(norm.running_var, activations.var((0, 2, 3)), rtol=0.02, atol=0)


@pytest.mark.slow
def test_graph_replay_matches_training_from_files(backbone, gpu, tmp_path, monkeypatch, caplog):  # noqa: F811
    """Images that do not fit on the GPU are read on the host, so nothing is captured."""
    monkeypatch.setenv("WUDABENCH_CACHE", str(tmp_path))
    monkeypatch.setattr("wudabench.io.pixel_cache.MAX_UNCACHED_BYTES", 0)
    monkeypatch.setattr("wudabench.io.pixel_cache.MAX_IN_MEMORY_BYTES", 0)
    runs = make_runs("bnet", backbone, max_rows=61)  # No other test has cached these splits.
    states = []
    for fraction in (0.4, 0):
        monkeypatch.setattr("wudabench.data.feature_store.GPU_IMAGE_MEMORY_FRACTION", fraction)
        module = train_module(runs, gpu)
        assert module.data.feature_store.reads_from_host == (fraction == 0)
        states.append({key: value.cpu() for key, value in module.state_dict().items()})
    assert "without a CUDA graph" not in caplog.text
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)


def test_timm_trunk_that_was_saved_without_normalisation_gets_none(backbone, tmp_path):
    (run,) = runs = make_trunk_runs(backbone, tmp_path, finetune=False, epochs=1)
    train_cohort(runs, CPU, RunDirectories(tmp_path, tmp_path, [tmp_path / "saved"]))
    saved_run = load_saved_run(tmp_path / "saved")
    for name in NORMALISATION_BUFFERS:
        del saved_run.weights[f"encoder.1.0.{name}"]
    body = saved_run.network(trunk=run.setup.settings.trunk).module.encoder[1][0]
    images = torch.rand(3, 3, 14, 14)
    assert torch.equal(body(images), body[0](images))


def test_classifier_predicts_without_the_backbone_files(tmp_path):
    arguments = {"embed_dim": 16, "depth": 1, "num_heads": 2}
    directory = save_backbone(tmp_path / "vit", "vit_tiny_patch16_224", arguments)
    generator = np.random.default_rng(0)
    labels = np.arange(40) % 2
    images = generator.integers(100, size=(40, 9, 9, 3), dtype=np.uint8)
    images[np.arange(40), :, :, labels] += 150
    settings = {"finetune": True, "image_size": 32, "epochs": 2, "iterations": 10}
    classifier = WudaClassifier(backbone=directory, settings=settings).fit(images, labels)
    assert (classifier.predict(images) == labels).all()
    classifier.save(tmp_path / "model")
    shutil.rmtree(directory)
    actual = WudaClassifier.load(tmp_path / "model").predict_proba(images)
    np.testing.assert_array_equal(actual, classifier.predict_proba(images))


def test_default_values_of_new_settings_keep_the_key():
    defaults = {"finetune": False, "weight_decay": 0, "schedule": "constant"}
    keys = [
        expand_grid(["books-dvd"], ["dann"], "smoke", overrides=overrides)[0].key
        for overrides in ({}, defaults, {"weight_decay": 0.1})
    ]
    assert keys[0] == keys[1] != keys[2]


def test_unsuitable_input_or_backbone_is_an_error(backbone, tmp_path):
    with pytest.raises(UserError, match="requires exactly one of `backbone`"):
        make_runs("dann", None)
    with pytest.raises(UserError, match="requires images"):
        train_module(make_smoke_runs("dann", "bing-sun", finetune=True, backbone=backbone))
    with pytest.raises(UserError, match="`linear` requires vectors"):
        train_module(make_runs("linear", backbone))
    for name in ("model.safetensors", "config.json", "preprocessor_config.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match="requires a timm backbone"):
        train_module(make_runs("dann", str(tmp_path)))


@pytest.mark.parametrize("name", QUICK_METHODS)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_freeze_batch_norm_keeps_the_pretrained_statistics(name, is_frozen, backbone):
    (body,) = get_bodies(train_module(make_runs(name, backbone, freeze_batch_norm=is_frozen)))
    reference = load_reference(backbone)
    assert torch.equal(body.model.bn1.running_var, reference.bn1.running_var) == is_frozen
    assert not torch.equal(body.model.bn1.weight, reference.bn1.weight)
