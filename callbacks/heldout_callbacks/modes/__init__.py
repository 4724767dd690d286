"""Do dropout and BatchNorm behave as each phase requires?"""
