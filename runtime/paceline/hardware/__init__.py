"""This process's device and memory, and the time that steps take on them."""
