extends: table1
title: "Table 1's methods on real digits: SVHN → MNIST"
leaderboard: true
rows:
  - {tasks: [recropped-mnist-noisy], noise: [P20, P45, S20, S45]}
