"""The work divider for samples: which of each batch this rank loads and trains on."""
