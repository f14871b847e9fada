"""How the TrainingJobs of one sweep are marked."""

NAME = "paceline.dev/sweep"
"""A label."""

VALUES = "paceline.dev/sweep-values"
"""An annotation, for people: what this job was given."""
