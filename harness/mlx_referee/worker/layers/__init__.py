"""Taps a side's model during its plain pass, for the search for a layer that differs."""
