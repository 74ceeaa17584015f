"""The config files of nps-sro-ml, as a face on the engine."""
