"""Finding a model's or an adapter's files, on disk or on the Hugging Face hub."""
