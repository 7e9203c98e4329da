# Ablation: no `clutter` augmentation (images).
label: No clutter
extends: swallowtail
settings_for:
  images: {augment: [standardise, invert, jitter]}
