"""The scheduler on thousands of generated nodes."""
