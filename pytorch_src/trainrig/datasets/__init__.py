"""One package per data format. Each builds a `Source` and hands it to the shared engine."""
