"""Serves a model over HTTP, with a web page. Only `web` imports FastAPI and uvicorn."""
