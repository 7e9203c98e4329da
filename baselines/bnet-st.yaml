# Ablation: Branch I checks source samples only.
label: B-Net-ST
class_path: wudabench.methods.bnet.BNet
revision: 1
init_args:
  branch_one: source-rows
  branch_two: peer
