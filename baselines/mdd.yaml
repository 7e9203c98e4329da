label: MDD
class_path: wudabench.methods.mdd.MDD
revision: 1
search:
  learning_rate: {log: [0.001, 0.1]}
  weight: {log: [0.01, 1]}
  margin: {uniform: [1, 6]}
