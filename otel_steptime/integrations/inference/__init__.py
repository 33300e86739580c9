"""Finds the steps of a script that marks none. `steps.py` leads, and the rest serve it."""
