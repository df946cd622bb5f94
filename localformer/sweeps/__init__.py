"""Running many jobs: what state each is in, and starting those that are missing. No torch here."""
