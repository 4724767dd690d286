"""Does training do what it was meant to: the loss, the updates, the schedule, the statistics?"""
