"""Measures what a node can do and how much of that is free."""
