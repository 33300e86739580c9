"""Renderers. They read the summary model and nothing else."""
