from rollflow.core.seeding import derive_seed


def test_neighbouring_seeds_share_no_stream():
    seeds = [derive_seed(s, p, i) for s in range(10) for p in ("a", "b") for i in range(10)]
    assert len(set(seeds)) == len(seeds)


def test_no_seed_stays_no_seed():
    assert derive_seed(None, "envs", 1) is None
