"""The trust boundary: sandboxes, their process trees, and the client that talks to a worker."""
