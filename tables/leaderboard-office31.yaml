title: "Leaderboard: Office-31, the mean of its six tasks"
methods: [linear, source-only, dan, dann, atda, tcl, co-tcl, co-atda, bnet,
  cdan, mcc, shot, elr, gearnet, mdd, rda, cpc, dividemix, adamatch, swallowtail]
references: [no-target]
champion: swallowtail
average: false
ranks: true
rows:
  - {label: Clean, tasks: [office31], noise: [none]}
  - {label: S20, tasks: [office31], noise: [S20]}
  - {label: S40, tasks: [office31], noise: [S40]}
  - {label: P20, tasks: [office31], noise: [P20]}
  - {label: P40, tasks: [office31], noise: [P40]}
