"""Writes the example tables from scikit-learn's handwritten digits (Alpaydin and Kaynak 1998).

The target's digits are fainter than the source's, and 30% of noisy.csv's labels are wrong.
"""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

directory = Path(__file__).parent / "data"
random = np.random.default_rng(0)
directory.mkdir(exist_ok=True)
table = load_digits(as_frame=True).frame.rename(columns={"target": "digit"})
table.insert(0, "id", [f"scan-{row}" for row in range(len(table))])
source, target = table[:1000].copy(), table[1000:].copy()
pixels = table.columns[1:-1]
target[pixels] = (0.8 * target[pixels]).round()

source.to_csv(directory / "source.csv", index=False)
target.to_csv(directory / "target.csv", index=False)
target.drop(columns="digit").to_csv(directory / "unlabelled.csv", index=False)
wrong = (source.digit + random.integers(1, 10, len(source))) % 10
source["digit"] = np.where(random.random(len(source)) < 0.3, wrong, source.digit)
source.to_csv(directory / "noisy.csv", index=False)
print(f"Wrote source.csv, target.csv, noisy.csv and unlabelled.csv in {directory}")
