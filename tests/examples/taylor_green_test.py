import re

import numpy as np

from tests.support.programs import TAYLOR_GREEN, ProgramTest


def energies(size, reynolds, dt, steps):
    """The energy and its dissipation after each step, by complex transforms of whole fields."""
    axes = (-3, -2, -1)
    x, y, z = np.mgrid[:size, :size, :size] * (2 * np.pi / size)
    k = np.array(np.meshgrid(*[np.rint(np.fft.fftfreq(size) * size)] * 3, indexing="ij"))
    k2 = np.sum(k * k, axis=0)
    kept = np.all(3 * np.abs(k) < size, axis=0)

    def on_grid(spectra):
        return np.fft.ifftn(spectra, axes=axes).real

    # The example uses the rotational form of this term. They agree once the pressure is taken out.
    def slope(spectra):
        u = on_grid(spectra)
        advection = sum(u[j] * on_grid(1j * k[j] * spectra) for j in range(3))
        force = -np.fft.fftn(advection, axes=axes) * kept
        return force - k * np.sum(k * force, axis=0) / np.maximum(k2, 1) - k2 * spectra / reynolds

    vortex = [np.sin(x) * np.cos(y) * np.cos(z), -np.cos(x) * np.sin(y) * np.cos(z), 0 * z]
    spectra = np.fft.fftn(vortex, axes=axes)
    rows = []
    for _ in range(steps + 1):
        power = np.abs(spectra / size**3) ** 2
        rows.append([np.sum(power) / 2, np.sum(k2 * power) / reynolds])
        a = slope(spectra)
        b = slope(spectra + dt / 2 * a)
        c = slope(spectra + dt / 2 * b)
        d = slope(spectra + dt * c)
        spectra = spectra + dt / 6 * (a + 2 * b + 2 * c + d)
    return rows


class TaylorGreenTest(ProgramTest):
    def check(self, size, ranks, *options):
        options = (f"--size={size}", "--reynolds=50", "--dt=0.1", "--steps=20", *options)
        report = self.succeed(TAYLOR_GREEN, "--report-every=1", *options, ranks=ranks)
        rows = np.array(re.findall(r"energy (\S+), dissipation (\S+)", report), dtype=float)
        np.testing.assert_allclose(rows, energies(size, 50, 0.1, 20), rtol=1e-12, atol=0)

    def test_its_energy_is_numpys_on_slabs(self):
        self.check(16, 1)
        self.check(16, 3, "--backend=mpi")
        self.check(9, 4)

    def test_its_energy_is_numpys_on_pencils(self):
        self.check(12, 4, "--columns=2")

    def test_it_refuses_bad_options(self):
        self.refuse(TAYLOR_GREEN, "--size=3", saying=["--size is 3", "4 or more"])
        self.refuse(TAYLOR_GREEN, "--dt=0", saying=["--dt", "above 0"])
        self.refuse(TAYLOR_GREEN, "--size=12", "--dt=5", saying=["blown up", "--dt below 5"])
