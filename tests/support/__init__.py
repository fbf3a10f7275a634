"""What the tests build for themselves: models, challenges, records and servers."""
