"""A pull request's comment: which run it is about, what it says, and posting it."""
