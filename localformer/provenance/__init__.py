"""What made a run: its source, its orders and its weights, and how two versions differ. It needs no torch."""
