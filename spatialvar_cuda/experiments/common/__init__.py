"""What the experiments share: options, jobs, run folders and reports."""
