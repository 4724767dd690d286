"""Is the test set looked at only once?"""
