"""Search by words and by meaning, and the index behind it."""
