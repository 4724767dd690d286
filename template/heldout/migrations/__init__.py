"""Support for earlier releases' formats. Each file upgrades one kind of stored data on reading."""
