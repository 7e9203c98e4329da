# Upper reference: the same network on clean target labels.
label: Target-supervised
class_path: wudabench.methods.single_network.SingleNetwork
revision: 1
trains_on: clean-target
