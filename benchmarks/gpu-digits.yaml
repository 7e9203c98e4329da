# The paper's digit settings, on stand-ins that need no download.
extends: digits
tasks:
  rendered10k-mnist5k: {source: synd-rendered-10k, target: mnist-5k}
profiles:
  smoke:
    data: {synd-rendered-10k: synd-rendered-1k}
