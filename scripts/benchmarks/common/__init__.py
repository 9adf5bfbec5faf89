"""What every benchmark shares: its options, devices, models, scores and tables."""
