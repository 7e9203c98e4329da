title: "Table 1: digits"
methods: [dan, dann, atda, tcl, co-tcl, co-atda, bnet]
references: [source-only]
stand_in: table1-rendered
leaderboard: true
rows:
  - {tasks: [synd-mnist, mnist-synd], noise: [P20, P45, S20, S45]}
