title: "Leaderboard: CIFAR-10N → STL-10, with human labels"
methods: [source-only, dan, dann, atda, tcl, co-tcl, co-atda, bnet, shot,
  mdd, rda, cpc, dividemix, adamatch, swallowtail]
champion: swallowtail
average: false
ranks: true
rows:
  - {label: One annotator, tasks: [cifar10n], noise: [random1]}
  - {label: Worst labels, tasks: [cifar10n], noise: [worst-voter]}
