"""Looking inside a database: outlines, blocks, the HTML page, and consistency."""
