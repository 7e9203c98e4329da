extends: table7
rows:
  - {label: Alone, tasks: [rendered-mnist], noise: [S20], settings: {cohort_size: 1}}
  - {label: In a cohort, tasks: [rendered-mnist], noise: [P20, P45, S20, S45]}
