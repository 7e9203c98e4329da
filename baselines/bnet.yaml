# In both branches, each network trains on its peer's small-loss samples.
label: B-Net
class_path: wudabench.methods.bnet.BNet
revision: 1
init_args:
  branch_one: peer
  branch_two: peer
search:
  learning_rate: {log: [0.001, 0.1]}
  confidence: {uniform: [0.6, 0.98]}
  penalty_weight: {log: [0.0001, 0.1]}
  tau: {uniform: [0.05, 0.5]}
