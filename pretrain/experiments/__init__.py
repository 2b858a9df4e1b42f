"""Tells which settings give the better model: `mallam compare` and `mallam sweep`."""
