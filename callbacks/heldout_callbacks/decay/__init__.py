"""What do the optimizers do to each parameter?"""
