"""`paceline profile`: measures one idle device of each model and driver. Start at `run.py`."""
