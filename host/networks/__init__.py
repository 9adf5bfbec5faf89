"""Graphs that lathost makes up: random stacks for the fit, probes for fusion, and well-known networks to judge by."""
