"""Files on this machine: atomic writes, folder trees, the cache and the bundled data."""
