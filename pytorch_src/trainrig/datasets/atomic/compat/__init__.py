"""nvalchemi's data classes, datasets, reader and writer, as a face on the store."""
