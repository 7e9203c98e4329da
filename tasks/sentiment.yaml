# Amazon reviews as bags of words over 5,000 tokens: Tables 5 and 6.
tasks:
  books-dvd: {source: books, target: dvd, label: B→D}
  books-electronics: {source: books, target: electronics, label: B→E}
  books-kitchen: {source: books, target: kitchen, label: B→K}
  dvd-books: {source: dvd, target: books, label: D→B}
  dvd-electronics: {source: dvd, target: electronics, label: D→E}
  dvd-kitchen: {source: dvd, target: kitchen, label: D→K}
  electronics-books: {source: electronics, target: books, label: E→B}
  electronics-dvd: {source: electronics, target: dvd, label: E→D}
  electronics-kitchen: {source: electronics, target: kitchen, label: E→K}
  kitchen-books: {source: kitchen, target: books, label: K→B}
  kitchen-dvd: {source: kitchen, target: dvd, label: K→D}
  kitchen-electronics: {source: kitchen, target: electronics, label: K→E}
noise: [S20, S45]
bag_of_words: true

settings:
  network: shallow
  widths: [50]
  initialisation: paper
  optimiser: adagrad
  learning_rate: 0.01
  epochs: 30
  iterations: 200
  batch_size: 24
  branch_one_batch: 12
  branch_two_batch: 12
  tau: 0.1
  tau_t: 0.05
  ramp_delay: 5
  penalty_weight: 0.001
  confidence: 0.9
  first_candidates: 500
  min_candidates: 500
  max_candidates: 1500
  adversarial_weight: 0.31
  discriminator_width: 0
# docs/protocol.md says how these were chosen.
init_args:
  gearnet: {threshold: 1.2733, transfer_weight: 0.1}

profiles:
  paper:
    seeds: 10
  quick:
    seeds: 2
    settings: {epochs: 12, iterations: 80, widths: [24], initialisation: torch, ramp_delay: 2}
  smoke:
    seeds: 2
    data:
      books: toy-reviews-0
      dvd: toy-reviews-1
      electronics: toy-reviews-2
      kitchen: toy-reviews-3
    settings: {epochs: 3, iterations: 5, widths: [8], initialisation: torch, ramp_delay: 0}
