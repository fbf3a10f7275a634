"""What leaves the runner, and how it is shown: the artifact rules, and the comment."""
