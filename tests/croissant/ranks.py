"""One rank of a real process group. It is here because a test module cannot be spawned."""

import json
import warnings


def read_as_rank(rank, folder, meeting, passes):
    """Write what each pass, a pair of dataset and `DataLoader` arguments, gave this rank."""
    import torch

    from trainrig.datasets.rddac import RDDACDataset

    torch.distributed.init_process_group("gloo", f"file://{meeting}/group", rank=rank, world_size=2)
    results = []
    for selection, loading in passes:
        dataset = RDDACDataset("force-curve", data_dir=folder, shuffle=True, seed=rank, **selection)
        with warnings.catch_warnings(record=True, action="always") as caught:
            loader = torch.utils.data.DataLoader(dataset, batch_size=None, **loading)
            marks = [record["force_data"][0, 1].item() for record in loader]
        results.append({"marks": marks, "warnings": [str(warning.message) for warning in caught]})
    (meeting / f"{rank}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()
