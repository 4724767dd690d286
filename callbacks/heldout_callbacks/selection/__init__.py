"""Is the model chosen by a sound validation score?"""
