label: AdaMatch
class_path: wudabench.methods.adamatch.AdaMatch
revision: 1
search:
  learning_rate: {log: [0.001, 0.1]}
  weight: {log: [0.1, 10]}
  threshold: {uniform: [0.7, 1]}
