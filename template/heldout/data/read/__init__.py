"""Files, folders and Hub ids as typed Arrow tables."""
