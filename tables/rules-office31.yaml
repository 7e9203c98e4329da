# Office-31 has no test split, so these runs hold out 10% of the source for the rule `source`.
title: "Epoch selection: Office-31, the mean of six tasks at S40 and P40"
methods: [dan, dann, atda, tcl, co-tcl, co-atda, bnet]
references: [no-target, linear, source-only, cdan, mcc, shot, elr, gearnet, swallowtail]
average: false
rows:
  - &row {label: Last, tasks: [office31], noise: [S40, P40], seeds: 3, settings: {holdout: 0.1}}
  - {<<: *row, label: Source, select: source}
  - {<<: *row, label: Information, select: information}
  - {<<: *row, label: Best, select: oracle}
