"""Searches a stranger's bytes for held-out data: streamed, unpacked, and never executed."""
