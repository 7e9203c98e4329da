extends: leaderboard-office31
title: "Office-31: accuracy against noise rate"
kind: by-noise
y_range: [45, 90]
rows:
  - {label: Symmetry noise, tasks: [office31], noise: [none, S20, S40]}
  - {label: Pair noise, tasks: [office31], noise: [none, P20, P40]}
