# Swallowtail was developed on two of these tasks.
title: "Leaderboard: sentiment"
methods: [linear, source-only, source-only-prepared, dan, dann, atda, tcl, co-tcl, co-atda,
  bnet, bnet-prepared, cdan, mcc, shot, elr, gearnet, swallowtail]
champion: swallowtail
average: false
rows:
  - label: Development (2 tasks) S20
    tasks: &development [books-dvd, electronics-kitchen]
    noise: [S20]
  - label: Held-out (10 tasks) S20
    tasks: &held_out [books-electronics, books-kitchen, dvd-books, dvd-electronics, dvd-kitchen,
      electronics-books, electronics-dvd, kitchen-books, kitchen-dvd, kitchen-electronics]
    noise: [S20]
  - {label: All 12 tasks S20, tasks: [sentiment], noise: [S20]}
  - {label: Development (2 tasks) S45, tasks: *development, noise: [S45]}
  - {label: Held-out (10 tasks) S45, tasks: *held_out, noise: [S45]}
  - {label: All 12 tasks S45, tasks: [sentiment], noise: [S45]}
