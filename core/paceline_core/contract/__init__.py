"""Every name through which the parts meet, defined once.

The parts never call each other. Images keep old runtimes for years, so a name here keeps its
meaning for good. This package imports only the standard library.
"""
