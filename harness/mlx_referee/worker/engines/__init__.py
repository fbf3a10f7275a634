"""The engines that `referee compare` ships. Each file becomes a side's runtime.py."""
