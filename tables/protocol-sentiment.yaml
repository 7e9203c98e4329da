# Tables 5 and 6 follow the released code in two settings. These rows follow the paper's text.
title: "B-Net where the paper and its code differ: sentiment, the mean of 12 tasks"
methods: [bnet]
average: false
rows:
  - &code {label: "As the code, S20", tasks: [sentiment], noise: [S20], seeds: 1}
  - {<<: *code, label: "500 candidates, S20", settings: {max_candidates: 500}}
  - {<<: *code, label: "No batch norm in Ft1 and Ft2, S20", settings: {target_batch_norm: false}}
  - &severe {<<: *code, label: "As the code, S45", noise: [S45]}
  - {<<: *severe, label: "500 candidates, S45", settings: {max_candidates: 500}}
  - {<<: *severe, label: "No batch norm in Ft1 and Ft2, S45", settings: {target_batch_norm: false}}
