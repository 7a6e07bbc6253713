"""Runs under xarray: writes a run as several NetCDF files, and prints the steps that it reads."""

import json
import os

import numpy as np
import xarray as xr

# Each file has a format, and a number of steps.
FILES = {
    "a.nc": ("NETCDF3_CLASSIC", 2),
    "b.nc": ("NETCDF3_64BIT", 0),
    "c.nc": ("NETCDF4", 3),
    "d.nc": ("NETCDF3_64BIT_DATA", 1),
}


def write(path, form, times, units):
    u = times[:, None, None] * 100 + np.arange(10.0).reshape(5, 2)
    steps = xr.Dataset(
        {
            "u": (("time", "y", "x"), u),
            "v": (("time", "y", "x"), u / 2),
            "depth": ("y", np.arange(5, dtype="i4")),
            "name": ("x", ["left", "right"]),
        },
        {"time": ("time", times, {"units": units})},
    )
    # Only NetCDF-4 allows an unlimited dimension in the middle.
    if form == "NETCDF4":
        steps["v"] = steps.v.transpose("y", "time", "x")
    packed = {"v": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    steps.to_netcdf(path, format=form, engine="netcdf4", encoding=packed, unlimited_dims=["time"])


os.mkdir("run")
os.mkdir("years")
os.mkdir("forecasts")
found = []
for name, (form, count) in FILES.items():
    times = np.arange(count, dtype="i4") + len(found)
    write(f"run/{name}", form, times, "days since 2000-01-01")
    with xr.open_dataset(f"run/{name}", decode_times=False) as steps:
        for step in range(count):
            sample = steps.isel(time=step)
            values = {
                key: sample[key].values.ravel().tolist() for key in ("u", "v", "time", "depth")
            }
            found.append({"file": name, "step": step, **values})
for year in (2000, 2001):
    write(f"years/{year}.nc", "NETCDF4", np.zeros(1, "i4"), f"days since {year}-01-01")
    with xr.open_dataset(f"years/{year}.nc", decode_times=False) as steps:
        steps.assign(valid=steps.time).to_netcdf(f"forecasts/{year}.nc")
print(json.dumps(found))
