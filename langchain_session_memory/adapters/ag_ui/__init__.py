"""AG-UI, the protocol between a page and an agent, on top of `ag-ui-langgraph`."""
