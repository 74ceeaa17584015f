"""The size of the periodic table, for the formats, scalers and models that index by element."""

ELEMENTS = 118
