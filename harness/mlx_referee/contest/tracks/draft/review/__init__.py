"""The four checks on a draft submission: hard evidence first, then a reviewer."""
