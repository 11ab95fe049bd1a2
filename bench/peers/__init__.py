"""Pacing, against other rate limiters. `__main__` gives the method."""
