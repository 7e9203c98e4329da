title: "Swallowtail's ablation: digits"
methods: [swallowtail-no-relabel, swallowtail-no-target, swallowtail-plain-inputs,
  swallowtail-no-clutter, swallowtail-no-balance, swallowtail-no-census, swallowtail-no-decay,
  swallowtail]
champion: swallowtail
average: false
rows:
  - {label: "S→M P45", tasks: [synd-mnist], noise: [P45]}
  - {label: "M→S P45", tasks: [mnist-synd], noise: [P45]}
