"""Completions through mlx-lm's own public calls. `completer.py` is the place to start."""
