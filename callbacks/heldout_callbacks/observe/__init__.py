"""What is seen of a run: torch's hooks and operations, and Lightning's names for the phases."""
