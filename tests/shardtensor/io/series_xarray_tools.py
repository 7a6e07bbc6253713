"""Runs under xarray: `write PATH...` writes samples, and `read PATH...` pickles what it reads.

Each path is read by xarray with no options, and by zarr-python from each array's own metadata.
"""

import pickle
import sys
import warnings

import numpy as np
import xarray as xr
import zarr


def plain(values):
    """Avoids pickling arrays, since the test has another release of NumPy."""
    values = np.asarray(values)
    items = values.astype("M8[h]").astype(str) if values.dtype.kind == "M" else values
    return {"dtype": str(values.dtype), "shape": values.shape, "items": items.tolist()}


def read(path):
    path, _, group = path.partition("::")
    with xr.open_dataset(path, **({"group": group} if group else {})) as data:
        variables = {
            name: {**plain(variable.values), "dims": variable.dims, "attrs": variable.attrs}
            for name, variable in data.variables.items()
        }
        found = {"variables": variables, "coords": set(data.coords), "attrs": data.attrs}
    own = zarr.open_group(path, path=group, mode="r", use_consolidated=False)
    return {**found, "own": {name: plain(array[...]) for name, array in own.arrays()}}


if __name__ == "__main__":
    if sys.argv[1] == "write":
        theirs = xr.Dataset({"t": ("x", np.arange(5.0))}, {"x": list("abcde")}, {"by": "xarray"})
        for target in sys.argv[2:]:
            theirs.to_zarr(target, zarr_format=3)
    else:
        # xarray warns about a group that lacks consolidated metadata.
        warnings.simplefilter("error", RuntimeWarning)
        with open("found.pickle", "wb") as file:
            pickle.dump({path: read(path) for path in sys.argv[2:]}, file, protocol=4)
