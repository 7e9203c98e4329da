# Swallowtail was developed on these tasks at S20 and P45.
title: "Leaderboard: digits, Swallowtail and its controls"
methods: [source-only, source-only-prepared, bnet, bnet-prepared, swallowtail]
champion: swallowtail
average: false
stand_in: leaderboard-digits-rendered
rows:
  - {label: "S→M, development (S20, P45)", tasks: [synd-mnist], noise: [S20, P45]}
  - {label: "S→M, held-out (P20, S45)", tasks: [synd-mnist], noise: [P20, S45]}
  - {label: "S→M, all four", tasks: [synd-mnist], noise: [P20, P45, S20, S45]}
  - {label: "M→S, development (S20, P45)", tasks: [mnist-synd], noise: [S20, P45]}
  - {label: "M→S, held-out (P20, S45)", tasks: [mnist-synd], noise: [P20, S45]}
  - {label: "M→S, all four", tasks: [mnist-synd], noise: [P20, P45, S20, S45]}
