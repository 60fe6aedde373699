"""Conversation memory for LangChain and LangGraph agents."""

from langchain_session_memory.memory import SessionMemory
