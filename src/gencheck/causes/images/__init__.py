"""Causes that only replies to prompts with images show. They need Pillow, so import them only when there are some."""
