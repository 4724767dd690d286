"""Pages and terminal text, made from run folders and results."""
