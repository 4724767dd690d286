"""All that knows of earlier formats. Each file upgrades one kind of stored thing as it is read."""
