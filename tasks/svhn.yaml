# MNIST ↔ SVHN with clean labels: Table 3.
extends: digits
tasks:
  mnist-svhn: {source: mnist, target: svhn, label: MNIST→SVHN}
  svhn-mnist: {source: svhn, target: mnist, label: SVHN→MNIST}
  mnist-recropped: {source: mnist, target: svhn-recropped, label: MNIST→svhn-recropped, stand_in: true}
  recropped-mnist: {source: svhn-recropped, target: mnist, label: svhn-recropped→MNIST, stand_in: true}
  mnist-svhn10k: {source: mnist, target: svhn-10k, label: MNIST→svhn-10k, stand_in: true}
  svhn10k-mnist: {source: svhn-10k, target: mnist, label: svhn-10k→MNIST, stand_in: true}
noise: [none]

settings: {learning_rate: 0.05, tau: 0.1, tau_t: 0.02}

profiles:
  standard:
    settings: {learning_rate: 0.01}
  quick:
    seeds: 3
    settings: {learning_rate: 0.01}
  smoke:
    data: {svhn: synd-rendered-1k, svhn-recropped: synd-rendered-1k, svhn-10k: synd-rendered-1k}
