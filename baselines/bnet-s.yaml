# Ablation: only source samples are checked.
label: B-Net-S
class_path: wudabench.methods.bnet.BNet
revision: 1
init_args:
  branch_one: source-rows
  branch_two: none
