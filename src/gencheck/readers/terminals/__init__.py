"""What the command-line clients of engines show in a terminal."""
