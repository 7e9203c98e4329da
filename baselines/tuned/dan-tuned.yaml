# Tuned by wudabench.
# The best of 8 trials by noisy_source_accuracy, at paper.
# books-dvd S20, electronics-kitchen S20
extends: dan
name: dan-tuned
label: DAN, tuned
settings:
  learning_rate: 0.00676
init_args:
  weight: 0.762
