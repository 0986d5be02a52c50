"""One adapter for each HTTP server, and the helpers that they share. `table` lists them."""
