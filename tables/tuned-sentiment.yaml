# The recipes come from the command in docs/results.md, renamed to avoid clashes with users' recipes.
# B-Net's best trial used its default settings.
title: "Tuned baselines, eight trials each: sentiment at S20"
methods:
  - dan
  - ../baselines/tuned/dan-tuned.yaml
  - dann
  - ../baselines/tuned/dann-tuned.yaml
  - atda
  - ../baselines/tuned/atda-tuned.yaml
  - tcl
  - ../baselines/tuned/tcl-tuned.yaml
  - co-tcl
  - ../baselines/tuned/co-tcl-tuned.yaml
  - co-atda
  - ../baselines/tuned/co-atda-tuned.yaml
  - bnet
average: false
rows:
  - {label: All 12 tasks, tasks: [sentiment], noise: [S20], seeds: 3}
