"""The HTTP interface and its page. Only `web` imports FastAPI and uvicorn."""
