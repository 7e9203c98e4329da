title: "Other noise and shift conditions: images"
methods: [source-only, bnet, swallowtail]
champion: swallowtail
average: false
rows:
  - {label: "S→M I20", tasks: [synd-mnist], noise: [I20]}
  - {label: "S→M I45", tasks: [synd-mnist], noise: [I45]}
  - {label: "S→M S20, 80/20 target", tasks: [synd-mnist+unbalanced], noise: [S20]}
  - {label: "S→M, clean labels", tasks: [synd-mnist], noise: [none]}
  - {tasks: [mnist-recropped, recropped-mnist], noise: [none]}
  - {label: Office-Caltech S20, tasks: [amazon-dslr, amazon-webcam, webcam-amazon], noise: [S20]}
  - {label: Office-Caltech S45, tasks: [amazon-dslr, amazon-webcam, webcam-amazon], noise: [S45]}
