title: "Other noise and shift conditions: sentiment"
methods: [source-only, bnet, swallowtail]
champion: swallowtail
average: false
rows:
  - {label: "D→E, K→B I20", tasks: [dvd-electronics, kitchen-books], noise: [I20]}
  - {label: "D→E, K→B I45", tasks: [dvd-electronics, kitchen-books], noise: [I45]}
  - {label: "D→E, K→B S20, 80/20 target", tasks: [dvd-electronics+unbalanced, kitchen-books+unbalanced], noise: [S20]}
  - {label: "D→E, K→B, clean labels", tasks: [dvd-electronics, kitchen-books], noise: [none]}
