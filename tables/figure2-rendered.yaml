extends: figure2
rows:
  - {label: "rendered→M, symmetry noise", tasks: [rendered-mnist], noise: [S5, S20, S35, S45, S60, S70]}
  - {label: "M→rendered, symmetry noise", tasks: [mnist-rendered], noise: [S5, S20, S35, S45, S60, S70]}
  - {label: "rendered→M, pair noise", tasks: [rendered-mnist], noise: [P5, P20, P35, P45]}
  - {label: "M→rendered, pair noise", tasks: [mnist-rendered], noise: [P5, P20, P35, P45]}
