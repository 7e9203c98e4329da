# Tuned by wudabench.
# The best of 8 trials by noisy_source_accuracy, at paper.
# books-dvd S20, electronics-kitchen S20
extends: co-atda
name: co-atda-tuned
label: Co+ATDA, tuned
settings:
  learning_rate: 0.0405
  confidence: 0.955
  penalty_weight: 0.0148
  tau: 0.406
