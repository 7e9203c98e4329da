extends: leaderboard-office31
title: "Leaderboard: Office-Home, the mean of its twelve tasks"
rows:
  - {label: Clean, tasks: [officehome], noise: [none]}
  - {label: S20, tasks: [officehome], noise: [S20]}
  - {label: S40, tasks: [officehome], noise: [S40]}
  - {label: P20, tasks: [officehome], noise: [P20]}
  - {label: P40, tasks: [officehome], noise: [P40]}
