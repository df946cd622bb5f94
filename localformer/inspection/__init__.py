"""Looking inside trained models (Section 4.4): what the scripts in `analysis/` compute."""
