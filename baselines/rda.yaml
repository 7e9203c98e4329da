label: RDA
class_path: wudabench.methods.rda.RDA
revision: 1
search:
  learning_rate: {log: [0.001, 0.1]}
  weight: {log: [0.01, 1]}
  drop_rate: {uniform: [0, 0.4]}
