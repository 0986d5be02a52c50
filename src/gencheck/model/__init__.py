"""What a model's own files declare."""
