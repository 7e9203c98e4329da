extends: leaderboard-digits
rows:
  - {label: "rendered→M, development (S20, P45)", tasks: [rendered-mnist], noise: [S20, P45]}
  - {label: "rendered→M, held-out (P20, S45)", tasks: [rendered-mnist], noise: [P20, S45]}
  - {label: "rendered→M, all four", tasks: [rendered-mnist], noise: [P20, P45, S20, S45]}
  - {label: "M→rendered, development (S20, P45)", tasks: [mnist-rendered], noise: [S20, P45]}
  - {label: "M→rendered, held-out (P20, S45)", tasks: [mnist-rendered], noise: [P20, S45]}
  - {label: "M→rendered, all four", tasks: [mnist-rendered], noise: [P20, P45, S20, S45]}
