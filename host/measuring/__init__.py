"""Timing graphs and model files on a device."""
