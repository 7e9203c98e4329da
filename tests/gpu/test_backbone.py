"""Extracting backbone features on a real GPU."""

import numpy as np
import pytest

from wudabench.preprocessing.backbone_files import find_backbone
from wudabench.preprocessing.backbones import extract_features, use_feature_device


@pytest.mark.gpu
def test_gpu_features_match_cpu_features(tmp_path):
    import timm
    import torch

    timm.models.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    images = np.random.default_rng(0).integers(256, size=(70, 40, 48, 3), dtype=np.uint8)
    backbone = find_backbone(str(tmp_path))
    cpu_features = extract_features(images, backbone, {})
    torch.cuda.reset_peak_memory_stats()
    with use_feature_device(torch.device("cuda", 0)):
        gpu_features = extract_features(images, backbone, {})
    assert torch.cuda.max_memory_allocated() > 64 * 3 * 160**2 * 4
    assert np.linalg.norm(gpu_features - cpu_features) < 0.01 * np.linalg.norm(cpu_features)
