"""The routes and logs for operators: health, metrics, and listing or loading adapters."""
