"""Turns what Prometheus holds into the records of `measurements`, for every part that asks.

Each metric has a query of its own, since some hosted stores refuse a pattern on the name.
"""
