"""The sweep: what to time next, how often, and on which device."""
