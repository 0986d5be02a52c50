"""Engines that are started anew for each batch of prompts. `table` lists them."""
