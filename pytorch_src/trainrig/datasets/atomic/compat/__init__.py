"""nvalchemi's data classes, datasets, reader and writer, built on `AtomicStore`."""
