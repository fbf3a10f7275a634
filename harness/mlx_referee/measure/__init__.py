"""Measures two engines on one workload: their timings, their fidelity and the intervals.

It knows nothing of contests. `sessions.measure` is the way in.
"""
