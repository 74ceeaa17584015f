"""Object condensation: clustering a calorimeter's hits, and deciding on the trigger."""
