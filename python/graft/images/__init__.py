"""Images, from a URL or an object to what the engine takes."""
