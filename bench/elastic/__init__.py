"""Workers that leave, join and are killed while a job trains."""
