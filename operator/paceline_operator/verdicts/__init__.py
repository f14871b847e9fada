"""How an attempt ended, and which worker or node is to blame."""
