"""The organiser's tools."""
