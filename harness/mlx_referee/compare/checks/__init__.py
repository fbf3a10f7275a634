"""The checks of a comparison, which come before any timing. `examination.py` runs them."""
