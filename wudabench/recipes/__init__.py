"""Experiment definitions: settings, method, task and table recipes, and their runs."""
