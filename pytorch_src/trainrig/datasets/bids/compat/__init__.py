"""The record interface of tensorbids, on the BIDS index and the NIfTI reader."""
