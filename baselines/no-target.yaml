# Lower reference: no target sample reaches the network, not even its batch norm.
label: No target
class_path: wudabench.methods.no_target.NoTarget
revision: 1
