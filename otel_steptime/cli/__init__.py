"""The `steptime` command."""
