"""Finding faulty records by their distance from normal ones. Only `figures` imports matplotlib."""
