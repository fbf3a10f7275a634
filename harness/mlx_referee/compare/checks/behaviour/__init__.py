"""The checks of text: prompts, replies, stopping and tool calls. `cases.py` lists them."""
