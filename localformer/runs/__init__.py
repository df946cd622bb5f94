"""What a run leaves on disk. No torch here, so that tables and status checks are quick."""
