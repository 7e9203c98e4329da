label: TCL
class_path: wudabench.methods.tcl.TCL
revision: 1
init_args:
  threshold: 1.2733
  transfer_weight: 0.1
  entropy_weight: 0.1
  warm_up: 0.15
search:
  learning_rate: {log: [0.001, 0.1]}
  weight: {log: [0.1, 10]}
  threshold: {log: [0.3, 3]}
