"""Scoring completions. Loads no torch, so that reward processes start at once."""
