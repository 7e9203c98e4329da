# It extends TCL, so that a profile's arguments for TCL hold here too.
label: GearNet
extends: tcl
class_path: wudabench.methods.gearnet.GearNet
# The authors' curriculum. Their threshold is -ln 0.5 - transfer_weight × ln(1 - 0.5).
init_args:
  threshold: 1.3863
  transfer_weight: 1.0
  warm_up: 0.5
