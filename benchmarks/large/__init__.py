"""Quick runs of large models on llama-server, from an empty cache."""
