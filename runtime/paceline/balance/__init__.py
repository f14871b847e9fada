"""How many samples each rank takes. Numbers in, shares out: no clock and no communication."""
