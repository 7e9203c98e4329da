title: "Table 5: sentiment at S20"
methods: [dan, dann, atda, tcl, co-tcl, co-atda, bnet]
references: [source-only, atda-tcs, target-supervised]
rows:
  - {tasks: [sentiment], noise: [S20]}
