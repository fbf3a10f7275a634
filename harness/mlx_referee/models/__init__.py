"""Models: the hub, their checkpoints, and what they need of a machine."""
