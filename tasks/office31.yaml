# Office-31's images, as features of a frozen ImageNet ResNet-50.
tasks:
  office31-amazon-dslr: {source: office31-amazon, target: office31-dslr, label: A→D}
  office31-amazon-webcam: {source: office31-amazon, target: office31-webcam, label: A→W}
  office31-dslr-amazon: {source: office31-dslr, target: office31-amazon, label: D→A}
  office31-dslr-webcam: {source: office31-dslr, target: office31-webcam, label: D→W}
  office31-webcam-amazon: {source: office31-webcam, target: office31-amazon, label: W→A}
  office31-webcam-dslr: {source: office31-webcam, target: office31-dslr, label: W→D}
noise: [none, S20, S40, P20, P40]

# docs/protocol.md says how these were chosen.
settings:
  backbone: timm/resnet50.tv_in1k
  network: shallow
  widths: [128]
  discriminator_width: 128
  initialisation: torch
  optimiser: sgd
  learning_rate: 0.01
  epochs: 10
  iterations: 100
  batch_size: 64
  branch_one_batch: 32
  branch_two_batch: 64
  tau: 0.4
  tau_t: 0.05
  ramp_epochs: 3
  penalty_weight: 0.01
  confidence: 0.8
  first_candidates: 3000
  min_candidates: 3000
  max_candidates: 3000
init_args:
  elr: {weight: 7.0, momentum: 0.9}
  gearnet: {threshold: 1.2733, transfer_weight: 0.1}

profiles:
  paper:
    seeds: 10
  quick:
    seeds: 1
    settings: {widths: [64], discriminator_width: 64, epochs: 6, iterations: 50}
  smoke:
    seeds: 2
    data:
      office31-amazon: toy-features-0
      office31-dslr: toy-features-1
      office31-webcam: toy-features-2
    settings:
      backbone: null
      widths: [12]
      discriminator_width: 8
      epochs: 3
      iterations: 4
      batch_size: 16
      branch_one_batch: 8
      branch_two_batch: 16
      confidence: 0.1
