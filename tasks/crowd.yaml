# Sentences of film reviews, labelled by crowd workers → complete product reviews.
tasks:
  crowd-books: {source: film-sentences, target: books-text, label: Film→B}
  crowd-dvd: {source: film-sentences, target: dvd-text, label: Film→D}
  crowd-electronics: {source: film-sentences, target: electronics-text, label: Film→E}
  crowd-kitchen: {source: film-sentences, target: kitchen-text, label: Film→K}
noise: [none, majority, vote, worst-voter]
bag_of_words: true

# docs/protocol.md says how these were chosen.
settings:
  word_weights: tfidf
  network: shallow
  widths: [50]
  discriminator_width: 0
  initialisation: torch
  optimiser: adagrad
  learning_rate: 0.01
  epochs: 10
  iterations: 200
  batch_size: 24
  branch_one_batch: 12
  branch_two_batch: 12
  tau: 0.1
  tau_t: 0.05
  ramp_epochs: 3
  ramp_delay: 2
  penalty_weight: 0.001
  confidence: 0.9
  first_candidates: 500
  min_candidates: 500
  max_candidates: 1500
  adversarial_weight: 0.31
init_args:
  elr: {weight: 7.0, momentum: 0.9}
  gearnet: {threshold: 1.2733, transfer_weight: 0.1}

profiles:
  paper:
    seeds: 10
  quick:
    seeds: 1
    settings: {widths: [24], epochs: 6, iterations: 100}
  smoke:
    seeds: 2
    data:
      film-sentences: toy-votes
      books-text: toy-reviews-0
      dvd-text: toy-reviews-1
      electronics-text: toy-reviews-2
      kitchen-text: toy-reviews-3
    settings: {epochs: 3, iterations: 5, widths: [8], ramp_delay: 0}
