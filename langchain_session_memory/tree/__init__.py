"""The message tree: bodies, windows, and aligning a message list with them."""
