"""What a converted model multiplies: its coverage, workload, recovery and test vectors."""
