extends: table3
title: "Substitute for Table 3: clean labels, with 10,000 SVHN digits"
rows:
  - {tasks: [mnist-svhn10k, svhn10k-mnist], noise: [none]}
