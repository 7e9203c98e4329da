# Cross-entropy on the noisy source. Batch norm uses the target's statistics, as in AdaBN.
label: Source-only
class_path: wudabench.methods.single_network.SingleNetwork
revision: 1
search:
  learning_rate: {log: [0.001, 0.1]}
