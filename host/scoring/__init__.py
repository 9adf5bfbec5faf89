"""What counts as right: a prediction beside a measurement or a limit, and outputs beside the expected ones."""
