"""Drives an engine as its users do: through its own template, sampler, stop rules and caches."""
