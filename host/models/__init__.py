"""Users' model files as a runtime meets them: their bytes, their inputs and outputs, and the values to feed."""
