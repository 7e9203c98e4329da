extends: table5
title: "Table 6: sentiment at S45"
rows:
  - {tasks: [sentiment], noise: [S45]}
