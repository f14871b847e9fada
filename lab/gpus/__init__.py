"""Simulated GPUs for the lab's nodes. They can be measured, allocated and broken, and run nothing.

Each part stands in for one of NVIDIA's, so that Paceline and Kubernetes run unchanged:

    driver.py, nvml.c   the driver and its management library
    plugin.py           the device plugin
    toolkit.py          the container toolkit, which puts the driver into containers
"""
