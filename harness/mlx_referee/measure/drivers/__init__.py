"""The ways to drive a worker. Each turns a piece of work into named, timed parts."""
