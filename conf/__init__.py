"""Hydra configs. This file makes the folder importable, which is how Hydra finds it in a wheel."""
