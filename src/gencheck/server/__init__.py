"""The built-in engine: the reference, generating."""
