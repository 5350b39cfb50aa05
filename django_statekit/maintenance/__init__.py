"""Looking after what is stored: renaming, pruning, and finding and mending faults."""
