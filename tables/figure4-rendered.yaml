extends: figure4
title: "Figure 4: accuracy against epoch, rendered→M"
rows:
  - {tasks: [rendered-mnist], noise: [S20, S45, P20, P45]}
