"""Typed settings: their schema, their checks, and which of them identify a run. No torch here."""
