label: DivideMix
class_path: wudabench.methods.dividemix.DivideMix
revision: 1
search:
  learning_rate: {log: [0.001, 0.1]}
  unlabelled_weight: {choice: [0, 25, 50, 150]}
  alpha: {log: [0.5, 4]}
