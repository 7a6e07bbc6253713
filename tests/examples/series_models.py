"""The three models in NumPy, step by step as published, from the tensors that --weights writes."""

import numpy as np


def layer(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def fits(weight, bias, x, horizon, normalizes):
    length = x.shape[-1]
    mean, deviation = 0, 1
    if normalizes:
        mean = x.mean(-1, keepdims=True)
        deviation = np.sqrt(x.var(-1, ddof=1, keepdims=True) + 1e-5)
    low = np.fft.rfft((x - mean) / deviation)[..., : weight.shape[1]]
    whole = np.fft.irfft(low @ weight.T + bias, length + horizon)
    return (deviation * (length + horizon) / length * whole + mean)[..., -horizon:]


# The imputers take a window of [time, channels], with zeros where its mask is false.


def fits_imputer(weights, x, mask):
    embedded = layer(weights, "layers.0", np.hstack([x, mask]))
    y = fits(weights["layers.2.weight"], weights["layers.2.bias"], embedded.T, 0, False)
    return layer(weights, "layers.4", y.T)


def film_branch(weight, u, scale):
    steps, order, modes = len(u), len(weight), weight.shape[2]
    delta = 1 / (scale * steps)
    n, k = np.indices((order, order))
    a = (2 * n + 1) * np.where(n < k, -1, (-1.0) ** (n - k + 1))
    b = (2 * n[:, 0] + 1) * (-1.0) ** n[:, 0]
    inverse = np.linalg.inv(np.eye(order) - delta * a / 2)
    a, b = inverse @ (np.eye(order) + delta * a / 2), inverse @ (delta * b)
    memory = [np.zeros((u.shape[1], order))]
    for step in u:
        memory.append(memory[-1] @ a.T + np.outer(step, b))
    low = np.fft.rfft(memory[1:], axis=0)[:modes]
    last = np.fft.irfft(np.einsum("kcn,nok->kco", low, weight), steps, axis=0)[-1]
    places = 1 - 2 * delta * (scale * steps - steps + np.arange(steps))
    return np.polynomial.legendre.legval(places, last.T).T


def film_imputer(weights, x, mask, scales=(1, 2, 4)):
    u = weights["gain"] * layer(weights, "embedding", np.hstack([x, mask])) + weights["shift"]
    branches = [
        film_branch(weights[f"branch{index}.weight"], u, scales[index % len(scales)])
        for index in range(weights["merge.weight"].size)
    ]
    y = layer(weights, "merge", np.stack(branches, -1))[..., 0]
    return layer(weights, "projection", (y - weights["shift"]) / (weights["gain"] + 1e-10))


def encode(weights, x):
    padded = np.pad(x, [(1, 1), (0, 0)])
    taps = [padded[k : k + len(x)] @ weights["encoder.1.weight"][..., k].T for k in range(3)]
    return np.maximum(layer(weights, "encoder.3", sum(taps) + weights["encoder.1.bias"]), 0)


def decode(weights, z):
    for name in ("decoder.0", "decoder.2"):
        z = np.maximum(layer(weights, name, z), 0)
    return layer(weights, "decoder.4", z)


def gpvae_imputer(weights, x, _mask):
    return decode(weights, layer(weights, "mean", encode(weights, x)))


def gpvae_losses(weights, x, mask, kernels, beta, samples, draws):
    """Returns one loss for each of the draws."""
    features, steps = encode(weights, x), len(x)
    means = layer(weights, "mean", features)
    bands = 1 / (1 + np.exp(-layer(weights, "precision", features)))
    noise = np.random.default_rng(0).standard_normal((samples, draws, *means.shape))
    z, kl, log_ratio = np.empty_like(noise), 0, 0
    for d, kernel in enumerate(kernels):
        upper = np.diag(1 + bands[:, 2 * d]) + np.diag(bands[:-1, 2 * d + 1], 1)
        z[..., d] = means[:, d] + noise[..., d] @ np.linalg.inv(upper)
        precision, covariance = np.linalg.inv(kernel), np.linalg.inv(upper @ upper.T)
        volumes = np.linalg.slogdet(kernel)[1] + 2 * np.log(np.diag(upper)).sum()
        distance = means[:, d] @ precision @ means[:, d]
        kl += (np.trace(precision @ covariance) + distance - steps + volumes) / 2
        log_ratio += (
            (noise[..., d] ** 2 - z[..., d] @ precision * z[..., d]).sum(-1) - volumes
        ) / 2
    nll = (mask * ((x - decode(weights, z)) ** 2 + np.log(2 * np.pi))).sum((-2, -1)) / 2
    return nll[0] + beta * kl if samples == 1 else -np.logaddexp.reduce(log_ratio - nll)
