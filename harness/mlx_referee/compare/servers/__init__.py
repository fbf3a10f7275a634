"""Sides that are servers: a program, a ref that is built, or the URL of one that is running."""
