"""Where one gang should run: what each node can do, what is booked on it, and what a step costs."""
