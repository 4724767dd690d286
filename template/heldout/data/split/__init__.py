"""Assigning rows to splits, and keeping them there.

`assign.first_split` is the way in. It asks `history` which splits the rows already have, and has
`splitter` divide the others. `matching` finds rows in a `snapshot` of an earlier file, and a
`record` is the small part of a snapshot that is committed. `lineage` does the same for a run.
"""
