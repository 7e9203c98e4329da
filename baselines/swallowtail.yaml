# One recipe for images and one for vectors, the same at every noise rate.
label: Swallowtail
class_path: wudabench.methods.swallowtail.Swallowtail
revision: 1
revision_for: {vectors: 2, images: 2, dense: 3}
init_args:
  relabel_source: true
  target_weight: 1.0
  balance: 2.0
settings_for:
  images: {augment: [clutter, standardise, invert, jitter]}
  vectors: {word_weights: shared}
