"""What the drivers that generate share: prompts, turns, and a scenario's figures."""
