# Web images with natural label noise, as DeCAF7 features: Table 2.
tasks:
  bing-caltech256: {source: bing, target: caltech256, label: Bing→Caltech256}
  bing-imagenet: {source: bing, target: imagenet, label: Bing→ImageNet}
  bing-sun: {source: bing, target: sun, label: Bing→SUN}
  # Office-Caltech has clean labels: run these tasks with --noise.
  amazon-dslr: {source: office-amazon, target: office-dslr, label: Amazon→DSLR, stand_in: true}
  amazon-webcam: {source: office-amazon, target: office-webcam, label: Amazon→Webcam, stand_in: true}
  webcam-amazon: {source: office-webcam, target: office-amazon, label: Webcam→Amazon, stand_in: true}
noise: [none]

settings:
  network: deep
  widths: [1024, 128]
  initialisation: paper
  optimiser: sgd
  learning_rate: 0.05
  epochs: 30
  iterations: 200
  batch_size: 128
  branch_one_batch: 64
  branch_two_batch: 128
  tau: 0.2
  tau_t: 0.02
  penalty_weight: 0.01
  confidence: 0.8
  first_candidates: 3000
  min_candidates: 3000
  max_candidates: 4000

profiles:
  paper:
    seeds: 10
  quick:
    seeds: 3
    settings:
      widths: [48, 32]
      discriminator_width: 48
      initialisation: torch
      learning_rate: 0.01
      epochs: 12
      iterations: 25
      batch_size: 64
      branch_one_batch: 32
      branch_two_batch: 32
  smoke:
    seeds: 2
    data:
      bing: toy-features-0
      caltech256: toy-features-1
      imagenet: toy-features-2
      sun: toy-features-3
      office-amazon: toy-features-0
      office-dslr: toy-features-1
      office-webcam: toy-features-2
    settings:
      widths: [12, 10]
      discriminator_width: 8
      initialisation: torch
      epochs: 3
      iterations: 4
      batch_size: 16
      branch_one_batch: 8
      branch_two_batch: 16
      confidence: 0.1
