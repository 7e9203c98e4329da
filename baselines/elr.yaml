label: ELR
class_path: wudabench.methods.elr.ELR
revision: 1
search:
  learning_rate: {log: [0.001, 0.1]}
  weight: {log: [0.1, 10]}
  momentum: {uniform: [0.5, 0.99]}
