# SYN-DIGITS ↔ MNIST: Table 1.
tasks:
  synd-mnist: {source: synd, target: mnist, label: S→M}
  mnist-synd: {source: mnist, target: synd, label: M→S}
  rendered-mnist: {source: synd-rendered, target: mnist, label: rendered→M, stand_in: true}
  mnist-rendered: {source: mnist, target: synd-rendered, label: M→rendered, stand_in: true}
noise: [P20, P45, S20, S45]

settings:
  network: convolutional
  widths: [64, 64, 128, 3072, 2048]
  initialisation: paper
  optimiser: sgd
  learning_rate: 0.01
  epochs: 30
  iterations: 1000
  batch_size: 128
  branch_one_batch: 64
  branch_two_batch: 128
  tau: 0.4
  tau_t: 0.05
  penalty_weight: 0.01
  confidence: 0.95
  first_candidates: 1000
  min_candidates: 5000
  max_candidates: 15000
# The value that SHOT's authors use for digits.
init_args:
  shot: {label_weight: 0.1}

profiles:
  paper:
    seeds: 10
  standard:
    seeds: 3
    data: {synd: synd-rendered}
    settings:
      widths: [16, 32, 48, 256, 128]
      kernel_size: 3
      dropout: 0.2
      discriminator_width: 48
      initialisation: torch
      epochs: 15
      ramp_epochs: 3
      iterations: 300
      batch_size: 64
      branch_one_batch: 48
      branch_two_batch: 32
      confidence: 0.9
      min_candidates: 1000
      max_candidates: 2000
      statistics_rows: 500
      cpu_bf16: true
    # The largest values tried at which these methods fit the source as well as source-only.
    # Chosen on held-out noisy source samples; docs/protocol.md has the trials.
    init_args:
      dan: {weight: 0.3}
      dann: {weight: 0.3}
      tcl: {weight: 0.3, entropy_weight: 0.03, warm_up: 0.5}
      co-tcl: {weight: 0.3, entropy_weight: 0.03, warm_up: 0.5}
      # DANN's fraction of their default weight.
      mdd: {weight: 0.03}
      rda: {weight: 0.03}
  quick:
    seeds: 1
    data: {synd: synd-rendered-10k, synd-rendered: synd-rendered-10k, mnist: mnist-5k}
    settings:
      image_size: 24
      widths: [12, 16, 24, 96, 48]
      kernel_size: 3
      dropout: 0
      discriminator_width: 48
      initialisation: torch
      learning_rate: 0.01
      epochs: 8
      ramp_epochs: 3
      iterations: 120
      batch_size: 64
      branch_one_batch: 48
      branch_two_batch: 16
      confidence: 0.9
      min_candidates: 1000
      max_candidates: 2000
      statistics_rows: 500
    # With their adaptation terms at full weight and an early curriculum, these methods
    # fail to fit even the source in so few iterations. Chosen on held-out noisy source samples.
    init_args:
      dan: {weight: 0.1}
      dann: {weight: 0.1}
      tcl: {weight: 0.1, entropy_weight: 0.01, warm_up: 0.75}
      co-tcl: {weight: 0.1, entropy_weight: 0.01, warm_up: 0.75}
      mdd: {weight: 0.01}
      rda: {weight: 0.01}
  smoke:
    seeds: 2
    data: {synd: synd-rendered-1k, synd-rendered: synd-rendered-1k, mnist: mnist-5k}
    settings:
      max_rows: 200
      image_size: 12
      widths: [4, 4, 8, 16, 16]
      kernel_size: 3
      discriminator_width: 8
      initialisation: torch
      epochs: 3
      iterations: 3
      batch_size: 16
      branch_one_batch: 8
      branch_two_batch: 16
      confidence: 0.1
