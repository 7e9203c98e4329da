extends: figure5
title: "Figure 5: accuracy against epoch, M→rendered"
rows:
  - {tasks: [mnist-rendered], noise: [S20, S45, P20, P45]}
