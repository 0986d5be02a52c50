"""Library engines. These files need only the standard library and the engine, on Python 3.9 or later."""
