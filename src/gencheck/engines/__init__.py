"""One adapter a file, behind one small interface. The `*_kinds` tables list them."""
