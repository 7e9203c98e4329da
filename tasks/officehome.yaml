# The twelve ordered pairs of Office-Home's domains, with Office-31's backbone and settings.
extends: office31
tasks:
  officehome-art-clipart: {source: officehome-art, target: officehome-clipart, label: Ar→Cl}
  officehome-art-product: {source: officehome-art, target: officehome-product, label: Ar→Pr}
  officehome-art-realworld: {source: officehome-art, target: officehome-realworld, label: Ar→Rw}
  officehome-clipart-art: {source: officehome-clipart, target: officehome-art, label: Cl→Ar}
  officehome-clipart-product: {source: officehome-clipart, target: officehome-product, label: Cl→Pr}
  officehome-clipart-realworld: {source: officehome-clipart, target: officehome-realworld, label: Cl→Rw}
  officehome-product-art: {source: officehome-product, target: officehome-art, label: Pr→Ar}
  officehome-product-clipart: {source: officehome-product, target: officehome-clipart, label: Pr→Cl}
  officehome-product-realworld: {source: officehome-product, target: officehome-realworld, label: Pr→Rw}
  officehome-realworld-art: {source: officehome-realworld, target: officehome-art, label: Rw→Ar}
  officehome-realworld-clipart: {source: officehome-realworld, target: officehome-clipart, label: Rw→Cl}
  officehome-realworld-product: {source: officehome-realworld, target: officehome-product, label: Rw→Pr}
noise: [none, S20, S40, P20, P40]

profiles:
  smoke:
    data:
      officehome-art: toy-features-0
      officehome-clipart: toy-features-1
      officehome-product: toy-features-2
      officehome-realworld: toy-features-3
