"""The built-in methods, one LightningModule per file, and the functions that they share.

In tensor shapes, `run` indexes the runs of a cohort, which are trained as one batched model.
"""
