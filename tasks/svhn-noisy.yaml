# SVHN → MNIST with Table 1's noise and settings. The family `svhn` has Table 3's, for clean labels.
extends: digits
tasks:
  svhn-mnist-noisy: {source: svhn, target: mnist, label: SVHN→MNIST}
  recropped-mnist-noisy: {source: svhn-recropped, target: mnist, label: svhn-recropped→MNIST, stand_in: true}
noise: [P20, P45, S20, S45]

profiles:
  smoke:
    data: {svhn: synd-rendered-1k, svhn-recropped: synd-rendered-1k}
