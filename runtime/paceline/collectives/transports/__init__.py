"""NCCL, Gloo and MPI behind one interface."""
