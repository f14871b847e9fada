"""Places whole gangs of pods where they are predicted to finish soonest."""
