"""The totals, the summary that they give, and its findings. No I/O and no torch."""
