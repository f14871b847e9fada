class CliError(Exception):
    """The command cannot go on, and the message says why."""
