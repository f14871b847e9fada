"""The loop between two steps, and `prepare`, which puts the parts together at its seams."""
