extends: leaderboard-office31
title: "Office-31 on two frozen backbones, the mean of its six tasks"
ranks: false
row_ranks: true
rows:
  - {label: "S40, ResNet-50", tasks: [office31], noise: [S40], seeds: 3}
  - {label: "S40, DINOv2", tasks: [office31-dinov2], noise: [S40], seeds: 3}
  - {label: "P40, ResNet-50", tasks: [office31], noise: [P40], seeds: 3}
  - {label: "P40, DINOv2", tasks: [office31-dinov2], noise: [P40], seeds: 3}
