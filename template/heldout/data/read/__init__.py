"""Files, folders and Hub ids as Arrow tables, and parsers for their cells."""
