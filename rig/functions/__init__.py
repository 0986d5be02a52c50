"""Libraries behind a function, for the `python:` target. Each runs under the interpreter that has its library."""
