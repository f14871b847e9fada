"""`prepare`: one script's model and loader, spread over unequal ranks."""
