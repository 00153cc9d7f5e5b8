"""Many models, one verdict: from a zoo, through a process for each entry, to reports for CI."""
