"""Dynamic Resource Allocation, turned into counted resources that the ledger can book."""
