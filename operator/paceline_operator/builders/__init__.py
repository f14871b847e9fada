"""The objects that the operator creates, as plain manifests."""
