"""Are held-out rows really held out?"""
