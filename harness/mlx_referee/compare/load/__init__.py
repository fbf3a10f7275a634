"""The scenario `load`: requests that arrive at random, on one schedule for both sides."""
