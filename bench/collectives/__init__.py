"""Paceline's collectives against Gloo's, Open MPI's and MPICH's own, on shaped links."""
