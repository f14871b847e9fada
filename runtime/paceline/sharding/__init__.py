"""Models and optimisers whose state is divided between the ranks."""
