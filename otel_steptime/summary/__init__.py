"""The arithmetic, from ended sections to the summary model. No I/O and no torch."""
