"""Turning tables, text and images into model inputs."""
