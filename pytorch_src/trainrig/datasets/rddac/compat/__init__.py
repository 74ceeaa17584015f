"""What stands behind the modules named as in `rddac`: `croissant`, `pytorch` and `streaming`."""
