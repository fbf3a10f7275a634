"""The leaderboard: its log, its rules, its site and its commands."""
