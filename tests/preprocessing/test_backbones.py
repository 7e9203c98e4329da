"""Backbone features, compared with each library's documented usage on tiny and real models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from wudabench import WudaClassifier
from wudabench.cli import main
from wudabench.errors import MissingDataError, UserError
from wudabench.preprocessing import backbones
from wudabench.preprocessing.backbone_files import find_backbone
from wudabench.preprocessing.backbones import extract_features, get_cached_features

timm, hf, st = map(pytest.importorskip, ("timm", "transformers", "sentence_transformers"))

IMAGES = np.random.default_rng(0).integers(256, size=(11, 40, 48, 3), dtype=np.uint8)
PIL_IMAGES = [Image.fromarray(image) for image in IMAGES]
TOKENS = ["good", "bad", "film", "book", "very", "a", "the", "dull", "fine"]
TEXTS = np.array(["a very good film", "bad", "the book the very dull book", ""], object)
TRANSFORMER_CONFIG = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
VISION_CONFIG = TRANSFORMER_CONFIG | {"image_size": 32, "patch_size": 8}


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)


def compute_features(samples, name, is_format_1=False):
    return extract_features(samples, find_backbone(str(name)), None if is_format_1 else {})


def assert_close(features, expected):
    np.testing.assert_allclose(features, torch.as_tensor(expected).detach(), rtol=1e-3, atol=1e-4)


def save_timm_model(directory, name="test_resnet", **arguments):
    model = timm.create_model(name, **arguments).eval()
    timm.models.save_for_hf(model, directory, model_args=arguments, safe_serialization=True)
    return model


def compute_timm_reference(model):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    features = model.forward_features(torch.stack([transform(image) for image in PIL_IMAGES]))
    return model.forward_head(features, pre_logits=True)


def save_sentence_model(directory, pooling="mean"):
    vocabulary = {
        token: index for index, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *TOKENS])
    }
    hf.BertModel(hf.BertConfig(vocab_size=20, **TRANSFORMER_CONFIG)).save_pretrained(
        directory / "bert"
    )
    hf.BertTokenizer(vocab=vocabulary).save_pretrained(directory / "bert")
    from sentence_transformers.sentence_transformer import modules

    layers = modules.Transformer(str(directory / "bert")), modules.Pooling(16, pooling)
    model = st.SentenceTransformer(modules=[*layers, modules.Dense(16, 12)], device="cpu")
    model.save(str(directory / "sentences"), create_model_card=False)
    return model


TIMM_VIT_CONFIG = {"embed_dim": 16, "depth": 1, "num_heads": 2}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_resnet", {}),
        ("test_convnext", {}),
        ("vit_base_patch32_clip_224", TIMM_VIT_CONFIG),
        ("vit_base_patch16_siglip_224", TIMM_VIT_CONFIG),
        ("vit_base_patch16_224.mae", TIMM_VIT_CONFIG),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 6, "depths": [1, 1], "num_heads": [1, 2]}),
    ],
)
def test_timm_features_match_reference(name, arguments, tmp_path):
    model = save_timm_model(tmp_path, name, **arguments)
    assert_close(compute_features(IMAGES, tmp_path), compute_timm_reference(model))


def compute_pooler_output(model, inputs):
    return model.base_model(**inputs).pooler_output.flatten(1)


def compute_class_token(model, inputs):
    model.config.mask_ratio = 0.0
    return model.base_model(**inputs).last_hidden_state[:, 0]


def compute_image_embeds(model, inputs):
    output = model(input_ids=torch.ones(1, 2, dtype=torch.long), **inputs)
    return output.image_embeds


DUAL_ENCODER_CONFIG = {
    "text_config": TRANSFORMER_CONFIG | {"vocab_size": 9},
    "vision_config": VISION_CONFIG,
}
SWIN_CONFIG = {"image_size": 32, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 4}
MAE_CONFIG = VISION_CONFIG | {
    f"decoder_{name}": value for name, value in TRANSFORMER_CONFIG.items()
}
RESNET_CONFIG = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}


@pytest.mark.parametrize(
    ("class_name", "config", "compute_reference"),
    [
        ("SwinForImageClassification", SWIN_CONFIG, compute_pooler_output),
        ("ResNetForImageClassification", RESNET_CONFIG, compute_pooler_output),
        ("Dinov2Model", VISION_CONFIG, compute_pooler_output),
        ("ViTForImageClassification", VISION_CONFIG, compute_class_token),
        ("ViTMAEForPreTraining", MAE_CONFIG, compute_class_token),
        ("CLIPModel", DUAL_ENCODER_CONFIG, compute_image_embeds),
        ("SiglipModel", DUAL_ENCODER_CONFIG, compute_image_embeds),
        ("SiglipVisionModel", VISION_CONFIG, lambda model, inputs: model(**inputs).pooler_output),
    ],
)
def test_transformers_features_match_reference(class_name, config, compute_reference, tmp_path):
    model = getattr(hf, class_name)(getattr(hf, class_name).config_class(**config)).eval()
    processor = hf.ViTImageProcessor(size={"height": 32, "width": 32})
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    features = compute_features(IMAGES, tmp_path)
    if compute_reference is compute_image_embeds:  # The reference embeddings are L2-normalised.
        features /= np.linalg.norm(features, axis=1, keepdims=True)
    assert_close(
        features, compute_reference(model, processor(images=PIL_IMAGES, return_tensors="pt"))
    )
    if class_name.startswith("Swin"):  # Model format 1 always used the first token.
        inputs = processor(images=PIL_IMAGES, return_tensors="pt")
        assert_close(
            compute_features(IMAGES, tmp_path, is_format_1=True), compute_class_token(model, inputs)
        )


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_sentence_transformer_features_match_reference(pooling, tmp_path):
    model = save_sentence_model(tmp_path, pooling)
    assert_close(
        compute_features(TEXTS, tmp_path / "sentences"),
        [model.encode(text).tolist() for text in TEXTS],
    )
    assert compute_features(TEXTS, tmp_path / "bert").shape == (4, 16)


@pytest.mark.parametrize(
    "name", ["timm/resnet50.tv_in1k", "sentence-transformers/all-MiniLM-L6-v2"]
)
@pytest.mark.slow
def test_pretrained_model_features_match_reference(name):
    try:
        directory = find_backbone(name).directory
    except MissingDataError:
        pytest.skip(f"{name} has not been downloaded: wudabench data fetch {name}")
    if name.startswith("timm"):
        model = timm.create_model(
            "resnet50.tv_in1k", checkpoint_path=directory / "model.safetensors"
        )
        assert_close(compute_features(IMAGES, name), compute_timm_reference(model.eval()))
    else:  # Follow the model card's example, which does not use sentence-transformers.
        inputs = hf.AutoTokenizer.from_pretrained(directory)(
            list(TEXTS), padding=True, return_tensors="pt"
        )
        tokens = hf.AutoModel.from_pretrained(directory)(**inputs).last_hidden_state
        total = (tokens * inputs["attention_mask"][..., None]).sum(dim=1)
        assert_close(compute_features(TEXTS, name), torch.nn.functional.normalize(total))


def test_feature_cache_is_keyed_by_sample_and_weight_content(tmp_path, monkeypatch):
    calls = []

    def record_extraction(*arguments):
        calls.append(arguments)
        return extract_features(*arguments)

    monkeypatch.setattr(backbones, "extract_features", record_extraction)

    def read_cache(samples, name="model"):
        return get_cached_features(samples, find_backbone(str(tmp_path / name)), {})

    save_timm_model(tmp_path / "model")
    first = read_cache(IMAGES)
    order = [3, 3, *range(10, -1, -1)]
    assert_close(first, compute_features(IMAGES, tmp_path / "model"))
    shutil.copytree(tmp_path / "model", tmp_path / "copy")
    assert (read_cache(IMAGES[order], "copy") == first[order]).all()
    assert len(calls) == 1
    next((tmp_path / "cache/features").glob("*.safetensors")).write_bytes(b"truncated")
    assert (read_cache(IMAGES) == first).all()
    assert len(calls) == 2
    assert (read_cache(255 - IMAGES) != first).any()
    save_timm_model(tmp_path / "model")
    assert (read_cache(IMAGES) != first).any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_sweep_reuses_cached_features_and_new_weights_change_run_keys(tmp_path, capfd):
    for index, image in enumerate(PIL_IMAGES):
        (tmp_path / f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / f"photos/{index % 2}/{index}.png")
    save_timm_model(tmp_path / "model")
    (tmp_path / "task.yaml").write_text(
        "tasks: {custom: {source: a, target: b}}\ndata: {a: {train: photos}, b: {train: photos}}\n"
        "settings: {backbone: model, epochs: 1, iterations: 2, batch_size: 4}"
    )

    def run_command(method, command="run"):
        grid = f"--tasks={tmp_path}/task.yaml", f"--methods={method}", "--seeds=1"
        status = main([command, *grid, "--profile=smoke", f"--store={tmp_path}/store"])
        files = (tmp_path / "cache/features").glob("*.safetensors")
        assert status == 0 or command == "status"
        return capfd.readouterr().out, {file: file.stat().st_mtime_ns for file in files}

    cache_files = run_command("dann")[1]
    assert len(cache_files) == 1
    assert run_command("mcc")[1] == cache_files
    assert run_command("dann", "status")[0].startswith("1 done")
    save_timm_model(tmp_path / "model")
    assert run_command("dann", "status")[0].startswith("0 done")


def test_text_model_round_trips_and_rejects_changed_weights(tmp_path):
    save_sentence_model(tmp_path)
    rng = np.random.default_rng(0)
    labels = np.resize(["good", "bad"], 60)
    texts = [f"{f'{label} ' * 4}{' '.join(rng.choice(TOKENS[2:], 3))}" for label in labels]
    table = pd.DataFrame({"review": texts, "price": rng.normal(size=60)})
    settings = {"epochs": 2, "iterations": 30}
    model = WudaClassifier("source-only", settings, str(tmp_path / "sentences")).fit(table, labels)
    model.save(tmp_path / "fitted")
    loaded = WudaClassifier.load(tmp_path / "fitted")
    assert loaded.model_.spec.input_shape == (13,)
    assert loaded.score(table, labels) > 0.9
    assert_close(loaded.predict_proba(table[7:8]), model.predict_proba(table)[7:8])
    save_sentence_model(tmp_path)
    with pytest.raises(UserError, match="have changed since the model was fitted"):
        loaded.predict(table)
    with pytest.raises(UserError, match="a table without text"):
        model.fit(table[["price"]], labels)


def test_custom_code_and_pickles_are_never_loaded(tmp_path):
    save_sentence_model(tmp_path)
    directory = tmp_path / "sentences"
    marker_file = tmp_path / "ran"
    (directory / "custom.py").write_text(f"open({str(marker_file)!r}, 'w')\nclass Custom: pass")
    layers = json.loads((directory / "modules.json").read_text())
    (directory / "modules.json").write_text(json.dumps([layers[0] | {"type": "custom.Custom"}]))
    with pytest.raises(UserError, match="cannot load the backbone"):
        compute_features(TEXTS, directory)
    assert not marker_file.exists()
    timm.models.save_for_hf(
        timm.create_model("test_resnet"), tmp_path / "old", safe_serialization=False
    )
    with pytest.raises(UserError, match=r"no \.safetensors"):
        compute_features(IMAGES, tmp_path / "old")


def test_wrong_modality_or_missing_directory_is_rejected(tmp_path):
    save_sentence_model(tmp_path)
    save_timm_model(tmp_path / "images")
    for samples, name, message in (
        (IMAGES, "sentences", "cannot encode images"),
        (TEXTS, "images", "cannot encode text"),
    ):
        with pytest.raises(UserError, match=message):
            compute_features(samples, tmp_path / name)
    with pytest.raises(UserError, match="not a directory"):
        find_backbone(str(Path("absent").absolute()))


def test_hf_hub_offline_disables_downloads(monkeypatch):
    monkeypatch.delenv("WUDABENCH_OFFLINE")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(MissingDataError, match="HF_HUB_OFFLINE"):
        find_backbone("nobody/nothing")
