"""All that the runtime needs of other libraries and that they do not make public."""
