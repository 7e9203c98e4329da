"""Data sets, label noise and the DataModule that turns them into training batches."""
