# Tuned by wudabench.
# The best of 8 trials by noisy_source_accuracy, at paper.
# books-dvd S20, electronics-kitchen S20
extends: atda
name: atda-tuned
label: ATDA, tuned
settings:
  learning_rate: 0.00186
  confidence: 0.958
  penalty_weight: 0.0159
