"""Replays job traces through the real planner, and through other policies, on simulated GPUs."""
