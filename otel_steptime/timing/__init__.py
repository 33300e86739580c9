"""Records what happened: sections, steps, clocks and devices. Knows no report."""
