# The paper's review settings, on generated rows of the same shape.
extends: sentiment
tasks:
  toy-reviews: {source: toy-reviews-large-0, target: toy-reviews-large-1}
