"""What a worker that trains a dynamic graph network serves beside the usual metrics.

One series for each rank, labelled `rank`, served by that rank's pod.
"""

LANES = "paceline_graph_lanes"
"""Gauge. 1 or 2: the lanes on which the rank ran its last step."""

CACHE_BYTES = "paceline_graph_cache_bytes"
"""Gauge. The size of the results that the rank keeps between steps."""

OPERATORS = "paceline_graph_operators_total"
"""Counter. Operators that the rank has run."""

REUSED = "paceline_graph_reused_operators_total"
"""Counter. Operators that it did not run, because it had their result from another window."""
