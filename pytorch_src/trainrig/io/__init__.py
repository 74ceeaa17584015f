"""Bytes in, arrays out: tables and atomic writes, with no notion of training."""
