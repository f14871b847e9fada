"""Benchmarks. `make bench NAME=x` runs the module of that name."""
