"""A simulated GPU for one process: it lags its host, and checks the order of its streams.

Tensors stay on the CPU and work is done at once, so results are real. What is simulated is when
the host may know them, and which work a real device would be free to reorder.
"""
