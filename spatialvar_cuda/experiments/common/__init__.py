"""What the experiments share: methods, options, ranks, jobs, run folders and reports."""
