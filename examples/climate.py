"""Reduce years of daily temperatures, in a zarr array that is many times the size of its cache.

The array is read a month at a time, and the next month is decoded while this one is summed.
Without a GPU, it runs on NumPy arrays. Writing the array needs zarr, but reading it does not.

    python examples/climate.py
"""

import tempfile

import numpy as np
import zarr

import gpuio

YEARS, DAYS_A_MONTH, LATITUDES, LONGITUDES = 2, 30, 90, 180
DAYS = YEARS * 12 * DAYS_A_MONTH
CACHE_BYTES = 8 << 20


def make_array(path: str) -> None:
    """Write temperatures that fall towards the poles, and follow the seasons."""
    shape = DAYS, LATITUDES, LONGITUDES
    stored = zarr.create_array(
        path,
        shape=shape,
        dtype="f4",
        chunks=(DAYS_A_MONTH, 45, 90),
        shards=(12 * DAYS_A_MONTH, *shape[1:]),
        attributes={"units": "K"},
    )
    latitude = np.linspace(-np.pi / 2, np.pi / 2, LATITUDES)[:, None]
    season = np.cos(np.arange(DAYS) * 2 * np.pi / (12 * DAYS_A_MONTH))[:, None, None]
    weather = np.random.default_rng(0).standard_normal(shape, np.float32)
    stored[:] = np.round(250 + 50 * np.cos(latitude) - 15 * np.sin(latitude) * season + weather, 1)


def main(path: str) -> None:
    make_array(path)
    with gpuio.Context(cache_bytes=CACHE_BYTES) as ctx, ctx.array(path) as heat:
        print(f"{heat.shape} in chunks of {heat.chunks}, {heat.nbytes // CACHE_BYTES} x the cache")
        totals = [0.0] * 12
        for number, days in enumerate(gpuio.batches(heat, DAYS_A_MONTH, depth=2)):
            totals[number % 12] += days.sum(axis=0, dtype=np.float64)
        means = np.array([(total / (YEARS * DAYS_A_MONTH)).tolist() for total in totals])

        # The history of one place needs only the chunks that hold it.
        history = heat[:, 80, 10]
        low, high, units = float(history.min()), float(history.max()), heat.attrs["units"]
        print(f"Near the pole it was between {low:.1f} and {high:.1f} {units}.")

    by_month = zarr.open_array(path)[:].reshape(YEARS, 12, DAYS_A_MONTH, LATITUDES, LONGITUDES)
    if not np.allclose(means, by_month.mean(axis=(0, 2), dtype=np.float64)):
        raise SystemExit("The means differ from zarr's.")
    print("The means of all twelve months are those of zarr and NumPy.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(f"{scratch}/heat.zarr")
