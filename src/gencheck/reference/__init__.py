"""The torch model, the changes that can be made to it, and its plain decoder."""
