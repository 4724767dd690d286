"""Are held-out rows really held out, and like the training rows?"""
