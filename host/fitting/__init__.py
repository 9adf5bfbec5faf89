"""From stored samples to a predictor, with numpy alone."""
