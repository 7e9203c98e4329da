# Ablation: no class-prior estimation; the target is assumed to have the source's prior (images).
label: No census
extends: swallowtail
init_args: {census: false}
