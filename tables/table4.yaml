title: "Table 4: ablations of B-Net"
methods: [bnet-no-c, dcp-d, dcp-m, bnet-s, bnet-t, bnet-st, bnet-m, bnet]
references: [source-only]
average: false
rows:
  - {label: Digit, tasks: [digits], noise: [P20, P45, S20, S45]}
  - {label: Sentiment, tasks: [sentiment], noise: [S20, S45]}
  - {label: Real-world, tasks: [objects], noise: [none]}
