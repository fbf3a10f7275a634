"""Grades how far HEAD is from BASE, where they are not the same model."""
