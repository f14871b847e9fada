"""The model and the data of the example project."""
