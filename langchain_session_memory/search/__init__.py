"""Full-text search: text analysis, the index and ranking."""
