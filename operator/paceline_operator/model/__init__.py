"""Jobs, pods and statuses, as plain records."""
