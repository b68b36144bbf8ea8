"""The pages for a browser: adapters side by side at /, and the API at /docs."""
