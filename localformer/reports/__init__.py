"""What is made from many runs: comparisons, selections, their tables and their plots."""
