"""Moving work inside a model's call, so that the script sees only its own stock batches."""
