"""LangChain's and LangGraph's interfaces, translated to sessions."""
