"""What the checks of tools, reasoning and the user's own requests share: the prompt, the model, the parser."""
