"""Who is calling, and a run: its state, its lease, and how it starts, stops and ends."""
