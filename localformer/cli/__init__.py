"""The commands. Hydra stops here: the rest of the package gets typed, checked settings."""
