# Office-31's images, with an ImageNet ResNet as the trunk. `paper` is the recipe of TLlib's
# dann.py, and docs/vision.md lists the departures from it. Methods keep office31's arguments.
extends: office31
tasks:
  office31-finetune-amazon-dslr:
    {source: office31-amazon, target: office31-dslr, label: A→D, seeded_as: office31-amazon-dslr}
  office31-finetune-amazon-webcam:
    {source: office31-amazon, target: office31-webcam, label: A→W, seeded_as: office31-amazon-webcam}
  office31-finetune-dslr-amazon:
    {source: office31-dslr, target: office31-amazon, label: D→A, seeded_as: office31-dslr-amazon}
  office31-finetune-dslr-webcam:
    {source: office31-dslr, target: office31-webcam, label: D→W, seeded_as: office31-dslr-webcam}
  office31-finetune-webcam-amazon:
    {source: office31-webcam, target: office31-amazon, label: W→A, seeded_as: office31-webcam-amazon}
  office31-finetune-webcam-dslr:
    {source: office31-webcam, target: office31-dslr, label: W→D, seeded_as: office31-webcam-dslr}
noise: [none, S40]

settings:
  backbone: timm/resnet50.tv_in1k
  finetune: true
  backbone_lr_scale: 0.1
  image_size: 224
  augment: [crop, flip]
  cpu_bf16: true
  statistics_rows: 1024
  network: shallow
  widths: [256]
  dropout: 0
  discriminator_width: 1024
  discriminator_batch_norm: true
  initialisation: torch
  optimiser: sgd
  nesterov: true
  learning_rate: 0.01
  weight_decay: 0.001
  schedule: inverse
  epochs: 20
  iterations: 1000
  batch_size: 64

profiles:
  paper:
    seeds: 10
  standard:
    seeds: 1
    settings:
      backbone: timm/resnet18.a1_in1k
      freeze_batch_norm: true
      backbone_lr_scale: 0.03
      optimiser: adamw
      learning_rate: 0.003
      nesterov: false
      weight_decay: 0.01
      schedule: cosine
      image_size: 96
      statistics_rows: 256
      epochs: 4
      iterations: 75
      batch_size: 32
      branch_one_batch: 16
      branch_two_batch: 16
      ramp_epochs: 1
  quick:
    seeds: 1
    settings:
      backbone: timm/resnet18.a1_in1k
      freeze_batch_norm: true
      backbone_lr_scale: 0.03
      optimiser: adamw
      learning_rate: 0.003
      nesterov: false
      weight_decay: 0.01
      schedule: cosine
      image_size: 64
      max_rows: 800
      statistics_rows: 128
      widths: [256]
      discriminator_width: 256
      epochs: 3
      iterations: 40
      batch_size: 32
      branch_one_batch: 16
      branch_two_batch: 16
      ramp_epochs: 1
  # A small network from scratch, so that nothing is downloaded.
  smoke:
    seeds: 2
    data:
      office31-amazon: toy-image-votes
      office31-dslr: toy-image-votes
      office31-webcam: toy-images
    settings:
      backbone: null
      finetune: false
      image_size: 12
      cpu_bf16: null
      network: convolutional
      widths: [4, 4, 4, 12, 12]
      kernel_size: 3
      discriminator_width: 8
      epochs: 3
      iterations: 4
      batch_size: 16
