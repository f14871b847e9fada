"""Saving training as it runs, and taking it up again at any world size."""
