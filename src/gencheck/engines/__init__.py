"""One adapter a file, behind one small interface. `registry` lists them."""
