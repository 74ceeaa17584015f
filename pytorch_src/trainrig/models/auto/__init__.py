"""`model=auto`: facts about the data go in, and plain settings come out."""
