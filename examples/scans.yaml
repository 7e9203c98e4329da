# An example task on the CSV files that make_tables.py writes. Paths are relative to this file.
tasks:
  scans: {source: dark, target: faint, label: dark→faint}
data:
  dark: {train: data/source.csv, label: digit}
  faint: {train: data/target.csv, label: digit}
noise: [S20, P45]
settings:
  network: shallow
  widths: [64]
  trunk: trunk.py:Trunk
  epochs: 10
  iterations: 50
profiles:
  smoke:
    seeds: 2
    settings: {epochs: 2, iterations: 5}
