label: Co+ATDA
class_path: wudabench.methods.atda.ATDA
revision: 1
first_stage: co-teaching
search:
  learning_rate: {log: [0.001, 0.1]}
  confidence: {uniform: [0.6, 0.98]}
  penalty_weight: {log: [0.0001, 0.1]}
  tau: {uniform: [0.05, 0.5]}
