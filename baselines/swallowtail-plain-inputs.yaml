# Ablation: no augmentation; standard tf-idf.
label: No preparation
extends: swallowtail
settings_for:
  images: {augment: null}
  vectors: {word_weights: tfidf}
