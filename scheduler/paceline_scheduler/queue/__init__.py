"""Which gangs run now: the order of the queue, reservations, evictions and moves."""
