"""The leaderboard's rules. Pure: the same log always gives the same standings."""
