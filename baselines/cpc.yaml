label: CPC
class_path: wudabench.methods.cpc.CPC
revision: 1
search:
  learning_rate: {log: [0.001, 0.1]}
  clean_rate: {uniform: [0.6, 0.95]}
