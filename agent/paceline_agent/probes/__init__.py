"""Active measurements. They cost the node something, so they are short and take turns."""
