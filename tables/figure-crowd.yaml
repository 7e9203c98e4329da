extends: leaderboard-crowd
title: "Crowd labels: accuracy against noise"
kind: by-noise
y_range: [50, 75]
rows:
  - {label: Film sentences → product reviews, tasks: [crowd]}
