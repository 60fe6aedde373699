"""Learning facts from a user's messages. `blocks.facts` shows them, and `erasure` ends them."""
