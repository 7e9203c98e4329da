# What the authors' released code does: no exchange of selections, the in × in penalty, and SGD
# with momentum in every family.
label: B-Net (as released)
class_path: wudabench.methods.bnet.BNet
revision: 1
init_args:
  branch_one: own
  branch_two: own
  penalty_over_inputs: true
settings:
  optimiser: sgd
