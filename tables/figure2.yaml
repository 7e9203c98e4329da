title: "Figure 2: accuracy against noise rate"
kind: by-noise
methods: [dan, dann, atda, tcl, bnet]
stand_in: figure2-rendered
rows:
  - {label: "S→M, symmetry noise", tasks: [synd-mnist], noise: [S5, S20, S35, S45, S60, S70]}
  - {label: "M→S, symmetry noise", tasks: [mnist-synd], noise: [S5, S20, S35, S45, S60, S70]}
  - {label: "S→M, pair noise", tasks: [synd-mnist], noise: [P5, P20, P35, P45]}
  - {label: "M→S, pair noise", tasks: [mnist-synd], noise: [P5, P20, P35, P45]}
