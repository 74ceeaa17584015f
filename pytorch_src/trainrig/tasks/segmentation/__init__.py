"""Giving each voxel a label. Only `task` imports MONAI, and only `figures` matplotlib."""
