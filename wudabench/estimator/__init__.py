"""`fit`, `predict`, `compare` and the scikit-learn estimator, for users' data."""
