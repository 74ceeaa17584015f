# A reference energy for each element, and one scale for forces
default: {module: trainrig.scalers, type: Unscaled}
atomic_numbers: {module: trainrig.scalers, type: Elements}
energy: {module: trainrig.scalers, type: ReferenceEnergies}
target: {module: trainrig.scalers, type: ForceScale}
