"""Whatever would train another model than one process does is stopped or named here."""
