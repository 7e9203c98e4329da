title: "Epoch selection: sentiment, the mean of 12 tasks"
methods: [dan, dann, atda, tcl, co-tcl, co-atda, bnet]
references: [no-target, source-only, cdan, mcc, shot, elr, gearnet, swallowtail]
average: false
rows:
  - &S20 {label: "S20, last", tasks: [sentiment], noise: [S20], seeds: 3}
  - {<<: *S20, label: "S20, source", select: source}
  - {<<: *S20, label: "S20, information", select: information}
  - {<<: *S20, label: "S20, best", select: oracle}
  - &S45 {label: "S45, last", tasks: [sentiment], noise: [S45], seeds: 3}
  - {<<: *S45, label: "S45, source", select: source}
  - {<<: *S45, label: "S45, information", select: information}
  - {<<: *S45, label: "S45, best", select: oracle}
