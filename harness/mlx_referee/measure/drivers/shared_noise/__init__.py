"""A runtime generates freely, sampling with the referee's noise, and the reference replays it.

The timed parts are scenarios.
"""
