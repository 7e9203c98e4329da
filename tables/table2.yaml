title: "Table 2: web images with natural noise"
methods: [dan, dann, atda, tcl, co-tcl, co-atda, bnet]
references: [source-only]
stand_in: table2-office
leaderboard: true
rows:
  - {tasks: [objects], noise: [none]}
