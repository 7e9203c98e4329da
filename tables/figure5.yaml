title: "Figure 5: accuracy against epoch, M→S"
kind: by-epoch
methods: [atda, co-atda, bnet]
references: [atda-tcs]
stand_in: figure5-rendered
rows:
  - {tasks: [mnist-synd], noise: [S20, S45, P20, P45]}
