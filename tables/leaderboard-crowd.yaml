title: "Leaderboard: crowd labels, the mean of four targets"
methods: [linear, source-only, dan, dann, atda, tcl, co-tcl, co-atda, bnet,
  cdan, mcc, shot, elr, gearnet, swallowtail]
references: [no-target]
champion: swallowtail
average: false
ranks: true
rows:
  - {label: Clean, tasks: [crowd], noise: [none]}
  - {label: Majority, tasks: [crowd], noise: [majority]}
  - {label: One vote, tasks: [crowd], noise: [vote]}
  - {label: Least reliable annotator (a constructed worst case), tasks: [crowd], noise: [worst-voter]}
