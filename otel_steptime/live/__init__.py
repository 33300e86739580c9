"""What a run tells while the job is still going: log lines, hooks and the hang watch."""
