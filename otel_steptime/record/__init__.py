"""On the job's thread: become the current span, mark the device, read the clock, append."""
