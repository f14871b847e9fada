"""Level two: a rank's groups as one graph of operators, run once each on one lane or two."""
