"""A contest: the organiser's commands, a run's jobs, the tracks, the verdict and its comment."""
