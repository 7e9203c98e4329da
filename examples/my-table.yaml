# An example table. Paths are relative to this file.
title: Entropy minimisation on the reviews
methods: [dann, bnet, entropy.yaml]
references: [source-only]
champion: entropy.yaml
average: false
rows:
  - {tasks: [books-dvd], noise: [S20, S45]}
  - {label: From kitchen, tasks: [kitchen-books, kitchen-dvd], noise: [S20]}
