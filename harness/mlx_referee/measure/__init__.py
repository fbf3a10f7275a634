"""Measures two engines on the same work: their timings, their fidelity and the intervals.

It knows nothing of contests or comparisons. `sessions.measure` is the way in.
"""
