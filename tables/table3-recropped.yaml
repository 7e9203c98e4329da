extends: table3
title: "Table 3: clean labels, on svhn-recropped"
rows:
  - {tasks: [mnist-recropped, recropped-mnist], noise: [none]}
