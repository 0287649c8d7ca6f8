def test_a_budget_with_a_range_as_long_as_a_selection():
    def fn(x):
        kept = x[x > 0]
        ramp = np.arange(len(kept))
        for _ in range(6):
            kept = np.sin(kept * 2) * np.cos(ramp)
        return np.sum(kept[ramp] ** 2)

    x = np.sin(np.arange(20000.0))
    np.testing.assert_allclose(gf.compile(fn, x, memory_budget="1.6MiB").grad(x), gf.grad(fn)(x), atol=1e-12)
