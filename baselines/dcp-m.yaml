# Ablation: each network trains on its own small-loss samples.
label: DCP-M
class_path: wudabench.methods.bnet.BNet
revision: 1
init_args:
  branch_one: own
  branch_two: own
