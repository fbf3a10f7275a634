"""Finds the layer, and the module in it, at which two sides' plain passes part."""
