title: "Table 7: running time"
kind: seconds
methods: [dan, dann, atda, tcl, co-tcl, co-atda, bnet]
references: [source-only]
average: false
stand_in: table7-rendered
rows:
  - {label: Alone, tasks: [synd-mnist], noise: [S20], settings: {cohort_size: 1}}
  - {label: In a cohort, tasks: [synd-mnist], noise: [P20, P45, S20, S45]}
