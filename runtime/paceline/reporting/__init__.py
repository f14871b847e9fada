"""What a process tells the outside: its log, its metrics and its final summary."""
