"""The checks of a comparison in which a side is a server.

A server has one model, shows only its best tokens, and may take only text. So its cases run on the
user's model with natural text, and their limits come from how far BASE disagrees with itself.
"""
