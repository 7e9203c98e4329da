label: Entropy
class_path: entropy.py:Entropy
init_args:
  weight: 0.1
search:
  weight: {log: [0.01, 1]}
