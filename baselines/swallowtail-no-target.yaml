# Ablation: no loss on target samples.
label: No target loss
extends: swallowtail
init_args: {target_weight: 0}
