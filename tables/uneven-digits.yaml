title: "Digits at S20, where five classes hold 80% of the target"
methods: [bnet, swallowtail]
references: [swallowtail-no-census]
champion: swallowtail
average: false
rows:
  - {label: S→M, tasks: [synd-mnist+unbalanced], noise: [S20]}
  - {label: M→S, tasks: [mnist-synd+unbalanced], noise: [S20]}
