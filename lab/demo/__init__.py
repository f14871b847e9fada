"""`make demo`: start the lab, and time one job on it with and without Paceline."""
