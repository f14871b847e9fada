"""Level one: which worker trains which snapshot group. All of it is pure."""
