"""Layers and optimisers with a leading run axis, and the factories for each network family."""
