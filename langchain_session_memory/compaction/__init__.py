"""What a model is sent: summaries, truncation, tool pairs and token counts."""
