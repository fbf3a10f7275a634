"""The pipeline, one file a job. Jobs share a run folder and nothing else."""
