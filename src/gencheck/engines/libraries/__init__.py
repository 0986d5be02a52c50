"""Python libraries as engines, loaded here or in a worker process. `table` lists them."""
