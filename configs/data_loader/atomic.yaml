# @package _global_
# Atomic structures -> energy and forces
defaults:
  - override /model@_global_.model: auto
  - override /task@_global_.task: energy_and_forces
  - override /scaling@_global_.scaling: atomic
  - override /optimizer@_global_.optimizer: adam_potential
  - override /lr_scheduler@_global_.lr_scheduler: onecycle
  - override /trainer@_global_.trainer: potential

name: atomic
data_loader:
  module: datasets.atomic
  type: AtomicDataLoader
  args:
    data_dir: null
    inputs: [atomic_numbers, edges, edge_vectors, cutoff]
    target: [energy, forces]
    partial_labels: true
    isolated_atoms: true
    cutoff: 5.0
    batch_size: 8
