# Tuned by wudabench.
# The best of 8 trials by noisy_source_accuracy, at paper.
# books-dvd S20, electronics-kitchen S20
extends: co-tcl
name: co-tcl-tuned
label: Co+TCL, tuned
settings:
  learning_rate: 0.0126
  tau: 0.117
init_args:
  weight: 8.08
  threshold: 0.915
