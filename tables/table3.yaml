title: "Table 3: clean labels"
methods: [dan, dann, atda, bnet]
references: [source-only]
average: false
stand_in: table3-recropped
rows:
  - {tasks: [mnist-svhn, svhn-mnist], noise: [none]}
