"""One topic a file: what to ask, and how to judge it. `table` lists them."""
