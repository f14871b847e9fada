"""What a job needs next. Nothing here calls the API server, or reads a clock."""
