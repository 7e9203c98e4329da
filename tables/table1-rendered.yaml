extends: table1
leaderboard: true
rows:
  - {tasks: [rendered-mnist, mnist-rendered], noise: [P20, P45, S20, S45]}
