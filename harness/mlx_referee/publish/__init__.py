"""What contests and comparisons both publish: comments, artifacts, workflows and charts."""
