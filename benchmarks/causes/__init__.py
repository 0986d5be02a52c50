"""The search for causes on llama-server, at the quick depth and with no hint."""
