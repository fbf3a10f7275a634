"""Checks a run's public folder: its files, its records, its score, and any leak."""
