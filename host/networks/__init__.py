"""Whole networks that lathost makes up: random stacks for the fit, and well-known ones for judging it."""
