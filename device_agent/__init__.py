"""Runs on the device: serves paired hosts, times their models and reports the device's condition."""
