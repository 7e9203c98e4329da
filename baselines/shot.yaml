label: SHOT
class_path: wudabench.methods.shot.SHOT
revision: 1
revision_for: {images: 2}
search:
  learning_rate: {log: [0.001, 0.1]}
  label_weight: {log: [0.03, 3]}
