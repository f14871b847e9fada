"""The gradient strategy for a model of which every rank holds a whole copy."""
