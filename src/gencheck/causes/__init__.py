"""Candidate causes, one family a file. `table` lists them, and `search` tries them."""
