# Office-31 with the same noisy labels and settings, as features of a frozen DINOv2 (ViT-S/14).
extends: office31
tasks:
  office31-dinov2-amazon-dslr:
    {source: office31-amazon, target: office31-dslr, label: A→D, seeded_as: office31-amazon-dslr}
  office31-dinov2-amazon-webcam:
    {source: office31-amazon, target: office31-webcam, label: A→W, seeded_as: office31-amazon-webcam}
  office31-dinov2-dslr-amazon:
    {source: office31-dslr, target: office31-amazon, label: D→A, seeded_as: office31-dslr-amazon}
  office31-dinov2-dslr-webcam:
    {source: office31-dslr, target: office31-webcam, label: D→W, seeded_as: office31-dslr-webcam}
  office31-dinov2-webcam-amazon:
    {source: office31-webcam, target: office31-amazon, label: W→A, seeded_as: office31-webcam-amazon}
  office31-dinov2-webcam-dslr:
    {source: office31-webcam, target: office31-dslr, label: W→D, seeded_as: office31-webcam-dslr}
noise: [none, S20, S40, P20, P40]

settings: {backbone: facebook/dinov2-small}

profiles:
  smoke:
    settings: {backbone: null}
