"""What only one or two benchmarks need: the rivals, the published data, and programs for other environments."""
