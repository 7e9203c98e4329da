"""Statistics, tables, figures and the HTML report, computed from stored results.

No module in this package imports torch.
"""
