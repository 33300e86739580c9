"""Thin layers on the timing primitive: other timers' habits, PyTorch and its trainers."""
