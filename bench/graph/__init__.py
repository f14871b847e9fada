"""The benchmark of `paceline.graph`."""
