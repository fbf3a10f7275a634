"""`referee compare`: two versions of an engine, with no contest."""
