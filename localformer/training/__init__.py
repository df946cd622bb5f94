"""The one training loop, with its ranks, optimizer and checkpoints. It knows no task."""
