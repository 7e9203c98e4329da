extends: table2
title: "Substitute for Table 2: Office-Caltech features with injected noise"
leaderboard: true
rows:
  - {tasks: [amazon-dslr, amazon-webcam, webcam-amazon], noise: [S20, S45]}
