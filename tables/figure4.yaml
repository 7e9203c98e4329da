title: "Figure 4: accuracy against epoch, S→M"
kind: by-epoch
methods: [atda, co-atda, bnet]
references: [atda-tcs]
stand_in: figure4-rendered
rows:
  - {tasks: [synd-mnist], noise: [S20, S45, P20, P45]}
