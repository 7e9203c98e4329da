label: MCC
class_path: wudabench.methods.mcc.MCC
revision: 1
search:
  learning_rate: {log: [0.001, 0.1]}
  weight: {log: [0.1, 10]}
