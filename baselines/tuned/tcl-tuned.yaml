# Tuned by wudabench.
# The best of 8 trials by noisy_source_accuracy, at paper.
# books-dvd S20, electronics-kitchen S20
extends: tcl
name: tcl-tuned
label: TCL, tuned
settings:
  learning_rate: 0.00186
init_args:
  weight: 2.93
  threshold: 0.995
