"""Suites: models by targets, each checked for loading, accuracy and speed, and their results over time."""
