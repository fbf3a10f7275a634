"""The leaderboard's static site: HTML, one style sheet and a badge. It has no script at all."""
