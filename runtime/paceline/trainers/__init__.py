"""Uneven shares inside other libraries' training loops."""
