"""printing_tools.py COUNT: writes seeded arrays, their options in "list", and NumPy's texts."""

import json
import sys
from pathlib import Path

import numpy as np

DTYPES = "? i1 i2 i4 i8 u1 u2 u4 u8".split() + "f2 f4 f8 c8 c16".split() * 4
SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0]
# The notation changes at these values, and rounding carries over or meets a tie at them.
LIMITS = [1e-4, 1, 1e3, 1e6, 1e8, 0.1, 100, 999.9999999999, 9.9999999996e99, 0.125, 2.5, 5e-324]
random = np.random.default_rng(0)


def reals(shape):
    kind = random.integers(7)
    values = random.normal(size=shape)
    if kind == 0:
        values = np.round(values * 10.0 ** random.integers(4), random.integers(4))
    elif kind == 1:
        values = values * 10.0 ** random.integers(-9, 10)
    elif kind == 2:
        values = values * 10.0 ** random.integers(-120, 120, shape)
    elif kind == 3:
        values = random.choice(random.choice(LIMITS, 2), shape)
    elif kind == 4:
        values = 2.0 ** (random.integers(-24, 24) + random.integers(5, size=shape))
    elif kind == 5:
        values = random.uniform(1, 9, shape) * 10.0 ** random.integers(-4, 8)
    share = random.choice([0, 0, 0, 0.2, 1])
    return np.where(random.random(shape) < share, random.choice(SPECIALS, shape), values)


def array_of(dtype, shape):
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < random.choice([0.5, 1]))
    if dtype.kind in "iu":
        most = min(np.iinfo(dtype).max, 10 ** int(random.integers(1, 21)))
        return random.integers(max(np.iinfo(dtype).min, -most), most, shape, dtype, endpoint=True)
    array = np.empty(shape, dtype)
    array.real = reals(shape)
    if dtype.kind == "c":
        array.imag = reals(shape)
    return array


lines, texts = [], []
np.seterr(all="ignore")
for number in range(int(sys.argv[1])):
    ndim = random.choice([0, 1, 1, 1, 2, 2, 3, 4])
    extents = [0] + [1, 2, 3, 6, 7, 9] * 3 + [40] * (4 if ndim < 3 else 0)
    array = array_of(np.dtype(random.choice(DTYPES)), tuple(random.choice(extents, ndim)))
    options = {
        "precision": int(random.choice([8, 8, 8, 0, 1, 2, 3, 5, 12, 20])),
        "threshold": int(random.choice([1000, 1000, 0, 6, 50])),
        "edgeitems": int(random.choice([3, 3, 1, 2, 4])),
        "max_line_width": int(random.choice([75, 75, random.integers(1, 120)])),
        "suppress_small": int(random.random() < 0.3),
    }
    np.save(f"{number}.npy", array)
    lines.append(" ".join(map(str, [f"{number}.npy", *options.values()])) + "\n")
    texts.append(np.array2string(array, **options))
Path("list").write_text("".join(lines))
print(json.dumps(texts))
