"""The torch model, its alterations and its plain decoder."""
