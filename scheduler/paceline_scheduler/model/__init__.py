"""The plain records on which the scheduler decides: nodes, accelerators, gangs and workloads."""
