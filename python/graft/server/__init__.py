"""The HTTP server. run.py starts it, and app.py assembles its routes."""
