#!/usr/bin/python3
"""numpy_reference.py TABLE OUTPUT: writes, as C++, what NumPy makes of operator_table.cc's rows.

Gradients are central differences of NumPy's own results, in float64 and complex128.
"""

import math
import re
import sys
import warnings
import zlib
from pathlib import Path

import numpy as np

ROW = re.compile(r'^ *\{"(.*?)", "(.*?)", "(.*?)", OURS', re.MULTILINE)
ROW_FILE = re.compile(r'^#include "tests/support/(operator_rows/.*)"', re.MULTILINE)
GRID = 128
STEP = 1e-6
SECOND_STEP = 2e-4
WILD = [0.0, -0.0, 1e-30, -1e-3, 1, -1, 20.5, -60, 88.5, 709, -800, 1e5, 1e30, np.inf, -np.inf]


class Inputs:
    """Makes the inputs of one case, of the dtypes listed; the last serves for any further ones."""

    def __init__(self, dtypes, seed):
        self.dtypes = [np.dtype(name) for name in dtypes.split("+")]
        self.random = np.random.default_rng(seed)
        # Odd multiples of 1 / GRID, each used once, keep differences away from ties and kinks.
        self.unused = list(self.random.permutation(np.arange(1 - 3 * GRID, 3 * GRID, 2)) / GRID)
        self.is_smooth = True

    def next_dtype(self):
        return self.dtypes.pop(0) if len(self.dtypes) > 1 else self.dtypes[0]

    def take(self, shape, low, high):
        chosen = [value for value in self.unused if low < value < high][: math.prod(shape)]
        self.unused = [value for value in self.unused if value not in chosen]
        return np.reshape(chosen, shape)

    def between(self, shape, low, high):
        dtype = self.next_dtype()
        if dtype.kind in "iub":
            least = low + 1 if low >= 0 else -9 * (dtype.kind == "i")
            values = self.random.integers(least, 2 if dtype.kind == "b" else 9, shape)
        else:
            values = self.take(shape, low, high)
        if dtype.kind == "c":
            values = values + 1j * self.take(shape, -high, high)
        return np.asarray(values, dtype)

    def any(self, *shape):
        return self.between(shape, -3, 3)

    def unit(self, *shape):
        return self.between(shape, -0.9, 0.9)

    def above(self, low, *shape):
        return self.between(shape, low, 3)

    def nonzero(self, count):
        values = self.above(1, count)
        values[1:] *= np.array(1 if values.dtype.kind == "u" else -1, values.dtype)
        return values

    def few(self, *shape):
        """With ties and zeros."""
        return self.random.integers(0, 3, shape).astype(self.next_dtype())

    def these(self, *values):
        self.is_smooth = False
        return np.array(values, self.next_dtype())

    def wild(self):
        return self.these(*WILD, np.nan, 2.5)

    def mask(self, *shape):
        return self.random.random(shape) < 0.5

    def index(self, extent, count):
        return self.random.integers(-extent, extent, count)

    def definite(self, batch, n):
        half = self.any(batch, n, n)
        return half + h(half) + np.eye(n, dtype=half.dtype) * 24


def h(matrices):
    return matrices.conj().swapaxes(-1, -2)


def put(array, where, value):
    copy = array.copy()
    copy[where] = value
    return copy


def added_at(array, index, rows):
    copy = array.copy()
    np.add.at(copy, index, rows)
    return copy


def scattered(array, dim, index, source, op, include_self=True):
    """torch.scatter_reduce, which also takes an index of one dimension."""
    terms = {}
    for place in np.ndindex(source.shape):
        target = list(place)
        target[dim] = index[place if index.ndim > 1 else place[dim]] % array.shape[dim]
        terms.setdefault(tuple(target), []).append(source[place])
    result = array.astype(np.result_type(array, source))
    for target, values in terms.items():
        value = op(values + [array[target]] * include_self)
        result[target] = np.floor(value) if result.dtype.kind in "iu" else value
    return result


def grid_sampled(image, grid, nearest=False, padding="zeros", align=False):
    """torch.nn.functional.grid_sample, as a weighted sum over all the cells."""
    weights = np.ones(grid.shape[:-1], grid.dtype)
    for extent, coordinate in zip(image.shape[2:], np.moveaxis(grid, -1, 0)[::-1], strict=True):
        if padding == "reflection":
            coordinate = 1 - np.abs((coordinate + 1) % 4 - 2)
        at = (coordinate + 1) * (extent - 1) / 2 if align else ((coordinate + 1) * extent - 1) / 2
        at = at if padding == "zeros" else np.clip(at, 0, extent - 1)
        at = (np.rint(at) if nearest else at).reshape(
            at.shape + (1,) * (weights.ndim - at.ndim + 1)
        )
        weights = weights[..., None] * np.maximum(1 - np.abs(at - np.arange(extent)), 0)
    cells = math.prod(image.shape[2:])
    samples = image.reshape(*image.shape[:2], cells) @ h(weights.reshape(len(grid), -1, cells))
    return samples.reshape(image.shape[:2] + grid.shape[1:-1]).astype(np.result_type(image, grid))


def like(source, result):
    """NumPy 2 transforms single precision as such; NumPy 1 does not."""
    if source.dtype.name not in ("float32", "complex64"):
        return result
    return result.astype("c8" if result.dtype.kind == "c" else "f4")


def low_modes(spectrum, *modes):
    """Keeps the frequencies from -m to m - 1 along each of the first dimensions, unless m is 0."""
    for axis, m in enumerate(modes):
        spectrum = spectrum.take(np.r_[:m, -m:0], axis) if m else spectrum
    return spectrum


def all_modes(low, *lengths):
    """Undoes low_modes, with zeros for the frequencies that it dropped."""
    for axis, n in enumerate(lengths):
        m = low.shape[axis] // 2
        low = np.insert(low, [m] * (n - 2 * m), 0, axis) if n else low
    return low


HELPERS = {
    "np": np,
    "s": np.s_,
    "h": h,
    "put": put,
    "added_at": added_at,
    "scattered": scattered,
    "grid_sampled": grid_sampled,
    "like": like,
    "exactly": lambda array: array.astype(object),
    "erf": lambda array: np.vectorize(math.erf)(array).astype(array.dtype),
    "erfc": lambda array: np.vectorize(math.erfc)(array).astype(array.dtype),
    "low_modes": low_modes,
    "all_modes": all_modes,
}


def evaluate(expression, inputs):
    return np.asarray(eval(expression, {**HELPERS, **dict(zip("abc", inputs, strict=False))}))


def gradient(expression, inputs, which, weights):
    """Of the real part of vdot(weights, result), by PyTorch's convention for complex numbers."""
    values = inputs[which]
    slopes = np.zeros_like(values)
    for index in np.ndindex(values.shape):
        for direction in (1, 1j) if values.dtype.kind == "c" else (1,):
            losses = []
            for step in (STEP, -STEP):
                moved = put(values, index, values[index] + direction * step)
                result = evaluate(expression, [*inputs[:which], moved, *inputs[which + 1 :]])
                losses.append(np.vdot(weights, result).real)
            slopes[index] += direction * (losses[0] - losses[1]) / (2 * STEP)
    return slopes


def moved_along(inputs, directions, step):
    return [x if v is None else x + step * v for x, v in zip(inputs, directions, strict=True)]


def tangent(expression, inputs, directions):
    """The derivative of the result along the directions."""
    ahead, behind = (
        evaluate(expression, moved_along(inputs, directions, h)) for h in (STEP, -STEP)
    )
    return np.asarray((ahead - behind) / (2 * STEP))


def hessian_product(expression, inputs, which, targets, directions):
    """One input's part of the Hessian of |result - targets|^2 / 2, times the directions."""

    def difference(index, unit, step):
        total = 0
        for along, across in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
            moved = moved_along(inputs, directions, along * step)
            values = np.asarray(moved[which])
            moved[which] = put(values, index, values[index] + across * unit * step)
            loss = np.sum(np.abs(evaluate(expression, moved) - targets) ** 2) / 2
            total += along * across * loss
        return total / (4 * step**2)

    products = np.zeros_like(inputs[which])
    for index in np.ndindex(products.shape):
        for unit in (1, 1j) if products.dtype.kind == "c" else (1,):
            # Richardson's extrapolation cancels the error that is quadratic in the step.
            fine, coarse = (difference(index, unit, h) for h in (SECOND_STEP, 2 * SECOND_STEP))
            products[index] += unit * (4 * fine - coarse) / 3
    return products


def normal_like(random, array):
    parts = random.normal(size=(2, *array.shape))
    return np.asarray(parts[0] + 1j * parts[1] if array.dtype.kind == "c" else parts[0])


def text_of(array):
    if array is None:
        return "none"
    return " ".join(
        map(str, [array.dtype.name, array.ndim, *array.shape, "x" + array.tobytes().hex()])
    )


def case_text(row, dtypes, recipe, expression):
    # The seed comes from the row's text, so that a new row leaves the others' inputs alone.
    maker = Inputs(dtypes, zlib.crc32((recipe + expression).encode()))
    recipes = {name: getattr(maker, name) for name in dir(maker)}
    inputs = list(eval(recipe + ",", {**recipes, "np": np}))
    result = evaluate(expression, inputs)
    weights, slope = None, None
    gradients, directions, products = ([None] * len(inputs) for _ in range(3))
    if maker.is_smooth and set(dtypes.split("+")) <= {"f8", "c16"} and result.dtype.kind in "fc":
        weights = normal_like(maker.random, result)
        variables = [which for which, values in enumerate(inputs) if values.dtype.kind in "fc"]
        for which in variables:
            gradients[which] = gradient(expression, inputs, which, weights)
            directions[which] = normal_like(maker.random, inputs[which]) / 2
        slope = tangent(expression, inputs, directions)
        for which in variables:
            products[which] = hessian_product(expression, inputs, which, weights, directions)
    tensors = map(text_of, [result, weights, slope, *inputs, *gradients, *directions, *products])
    return " ".join([str(row), dtypes, str(int(maker.is_smooth)), str(len(inputs)), *tensors])


def main(table, output):
    warnings.simplefilter("ignore")
    if np.__version__.startswith("1."):
        np._set_promotion_state("weak")
    files = [Path(table).parent / name for name in ROW_FILE.findall(Path(table).read_text())]
    rows = [row for file in files for row in ROW.findall(file.read_text())]
    cases = [
        f'    "{case_text(row, dtypes, recipe, expression)}",\n'
        for row, (variants, recipe, expression) in enumerate(rows)
        for dtypes in variants.split()
    ]
    Path(output).write_text(
        '#include "tests/support/operator_table.h"\n\n'
        f"const std::vector<const char*> shardtensor::test::kNumpyCases = {{\n{''.join(cases)}}};\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
