"""The training loop that all tasks share, with its ranks, optimizer and checkpoints."""
