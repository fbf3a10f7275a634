"""Completions through the public calls of transformers. `completer.py` is the place to start."""
