title: "Leaderboard: Office-31 with a fine-tuned backbone"
methods: [source-only, dann, mdd, rda, bnet]
average: false
ranks: true
rows:
  - {label: A→W clean, tasks: [office31-finetune-amazon-webcam], noise: [none]}
  - {label: A→W S40, tasks: [office31-finetune-amazon-webcam], noise: [S40]}
  - {label: W→A clean, tasks: [office31-finetune-webcam-amazon], noise: [none]}
  - {label: W→A S40, tasks: [office31-finetune-webcam-amazon], noise: [S40]}
