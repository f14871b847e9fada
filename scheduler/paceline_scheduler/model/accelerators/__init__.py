"""What GPUs a node has, and how fast each is. The scheduler and `paceline nodes` both ask here.

record.py      the one record, whatever it was read from
inventory.py   a node's list of them, from its resources, its labels and its agent
partitions.py  how much of a device a MIG instance or an AMD partition has
labels.py      what the makers' and the clouds' node labels say
telemetry.py   what the node's agent sees
ratings.py     how fast each trains: as profiled, else from catalogue.py, else a guess
"""
