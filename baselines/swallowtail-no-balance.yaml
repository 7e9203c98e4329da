# Ablation: no logit offsets to balance the predicted classes (images).
label: No balancing
extends: swallowtail
init_args: {balance: 0}
