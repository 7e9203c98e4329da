# CIFAR-10 with the labels that crowd workers gave → STL-10, on the nine classes that they share.
# The networks and training lengths are those of the digits, trained from scratch.
extends: digits
tasks:
  cifar10n-stl10: {source: cifar10n, target: stl10, label: CIFAR-10N→STL-10}
noise: [none, majority, random1, worst-voter]

profiles:
  quick:
    settings: {max_rows: 10000}
  smoke:
    data: {cifar10n: toy-image-votes, stl10: toy-images}
