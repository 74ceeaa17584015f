# A reference energy for each element, and one scale for forces
default: {module: datasets.atomic, type: Unscaled}
atomic_numbers: {module: datasets.atomic, type: Elements}
energy: {module: datasets.atomic, type: ReferenceEnergies}
target: {module: datasets.atomic, type: ForceScale}
