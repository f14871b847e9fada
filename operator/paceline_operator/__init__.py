"""Runs TrainingJobs: decides which pods a job has, and the job's fate."""
