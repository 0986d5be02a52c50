"""The families of causes: each is a file of forms and wording."""
