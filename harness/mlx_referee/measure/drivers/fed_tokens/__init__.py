"""The referee feeds a runtime its tokens, and reads all of the logits after each.

The timed parts are prefill and decode.
"""
