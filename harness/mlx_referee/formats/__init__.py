"""The file formats: their types, and reading and writing them against their schemas."""
