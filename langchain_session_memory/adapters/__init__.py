"""Translates LangChain's interfaces."""
