"""A chat app: a FastAPI server and one page. Start it with `make chat`."""
