# Ablation: train on the noisy source labels instead of soft labels.
label: No relabelling
extends: swallowtail
init_args: {relabel_source: false}
