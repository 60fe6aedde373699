"""Context blocks, the system prompt that they form, and their tools."""
