title: "Swallowtail's ablation: sentiment"
methods: [swallowtail-no-relabel, swallowtail-no-target, swallowtail-plain-inputs, swallowtail]
champion: swallowtail
average: false
rows:
  - {label: Development S20, tasks: [books-dvd, electronics-kitchen], noise: [S20]}
  - {label: Development S45, tasks: [books-dvd, electronics-kitchen], noise: [S45]}
