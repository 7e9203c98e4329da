extends: leaderboard-office31
title: "Leaderboard: PACS, the mean of its four targets"
rows:
  - {label: Clean, tasks: [pacs], noise: [none]}
  - {label: S40, tasks: [pacs], noise: [S40]}
  - {label: P40, tasks: [pacs], noise: [P40]}
