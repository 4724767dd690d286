"""The keys of a recipe, and the classes that it names."""
