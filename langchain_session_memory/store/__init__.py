"""LangGraph's store, in the memory's database, with an owner for each item."""
