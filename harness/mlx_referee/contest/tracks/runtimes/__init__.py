"""What the two tracks that time a runtime have in common."""
